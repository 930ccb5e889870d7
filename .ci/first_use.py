"""Imports, exports and plans with whichever libraries a plain install brings. Run after the demo."""

import attn_jax as aj

SENTENCES = ["The small dog sleeps.", "Today a cat sees the old king."]
PROMPT = "translate English to German: The house is wonderful."

demo = aj.load("runs/demo")
demo.save("runs/demo-hf", format="huggingface")
assert demo.translate(SENTENCES)[0] == "Der kleine Hund schläft."
assert aj.load("runs/demo-hf").translate(SENTENCES, max_length=30) == demo.translate(SENTENCES)
assert demo.evaluate(SENTENCES[0], "Der kleine Hund schläft.", metric="rouge")["rouge2"] == 100
for weights in ("bfloat16", "int8"):
    assert aj.load("runs/demo", weights=weights).translate(SENTENCES) == demo.translate(SENTENCES)

# An accelerator's step takes paths that a CPU's does not.
for preset, target in (("t5-tiny", {"tpu": "v5e-4"}), ("gpt-tiny", {"gpu": "h100-2"})):
    assert aj.runner.plan(aj.load_config(preset), **target).estimated_seconds_per_step > 0

try:
    t5 = aj.load("google-t5/t5-small")
except aj.UserError as error:
    if "cannot be reached" not in str(error):
        raise
    print(f"Skipped: {error}")
else:
    t5.save("runs/t5-hf", format="huggingface")
    for model in (t5, aj.load("runs/t5-hf")):
        assert model.generate(PROMPT) == ["Das Haus ist wunderbar."]
        # As Transformers has them.
        assert model.tokenizer.encode_prompts(["The <extra_id_0> walks"]) == [[37, 32099, 10681]]
    print("t5-small generates and exports.")
