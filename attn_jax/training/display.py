"""Progress for the person who watches: a bar on a terminal, plain lines elsewhere."""

from tqdm import tqdm

from attn_jax import notices
from attn_jax.config import TrainConfig
from attn_jax.metrics_file import Line
from attn_jax.training.ledger import Ledger


class Display:
    def __init__(self, train: TrainConfig, ledger: Ledger) -> None:
        self._train, self._ledger, self._loss = train, ledger, ""
        self._start = ledger.seconds, ledger.target_tokens, ledger.share_done(train)
        self._bar = notices.progress_bar(
            "", total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}"
        )

    def update(self) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(self._status(), refresh=False)
            self._bar.update(min(1.0, self._ledger.share_done(self._train)) - self._bar.n)

    def show(self, line: Line) -> None:
        self._loss = f"  loss {line['loss']:.3f}"
        extras = [f"{name} {value:.4g}" for name, value in line.items() if "val_" in name]
        if "flop_utilisation" in line:
            extras.insert(0, f"MFU {line['flop_utilisation']:.1%}")
        if "estimated_seconds_per_step" in line:
            measured, estimated = line["seconds_per_step"], line["estimated_seconds_per_step"]
            extras.insert(0, f"{1000 * measured:.1f} ms a step (estimated {1000 * estimated:.1f})")
        if self._bar.disable or any("val_" in name for name in line):
            notices.say("  ".join([self._status(), *extras]))

    def close(self) -> None:
        self._bar.close()

    def _status(self) -> str:
        ledger, (seconds, tokens, share) = self._ledger, self._start
        elapsed, done = max(ledger.seconds - seconds, 1e-9), ledger.share_done(self._train)
        left = max(0, 1 - done) * elapsed / max(done - share, 1e-9)
        rate = (ledger.target_tokens - tokens) / elapsed
        return f"step {ledger.step}{self._loss}  {rate:,.0f} tokens/s  {tqdm.format_interval(left)} left"
