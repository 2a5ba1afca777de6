# `make demo`: sample an answer to each example prompt, on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
input:
  paths: [examples/prompts.jsonl]
output:
  path: out/demo
decoding:
  max_tokens: 96
  temperature: 0.7
  top_p: 0.9
  seed: 0
