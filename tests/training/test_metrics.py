import struct

from etils import epath
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from attn_jax.training.metrics import MetricsLog, read_metrics


def test_a_resumed_log_drops_later_and_torn_lines_in_both_formats(tmp_path):
    folder = epath.Path(tmp_path)
    log = MetricsLog(folder, 0)
    for step in (1, 2, 3):
        log.write({"step": step, "loss": 1.0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    MetricsLog(folder, 2).write({"step": 3, "loss": 0.5})
    assert [(line["step"], line["loss"]) for line in read_metrics(folder)] == [
        (1, 1),
        (2, 1),
        (3, 0.5),
    ]

    (path,) = (tmp_path / "tensorboard").iterdir()
    rest, events, theirs = path.read_bytes(), [], RecordWriter(str(tmp_path / "theirs"))
    while rest:
        (size,) = struct.unpack("<Q", rest[:8])
        events.append(Event.FromString(rest[12 : 12 + size]))
        theirs.write(rest[12 : 12 + size])
        rest = rest[16 + size :]
    theirs.close()
    assert path.read_bytes() == (tmp_path / "theirs").read_bytes()
    assert [(e.step, e.summary.value[0].simple_value) for e in events[1:]] == [
        (1, 1),
        (2, 1),
        (3, 0.5),
    ]
