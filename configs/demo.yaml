# `make demo`: sample an answer to each example prompt, on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
input:
  paths: [examples/prompts.jsonl]
  template: "{{ prompt }} Answer in one or two sentences."
output:
  path: out/demo
decoding:
  max_tokens: 1024
  temperature: 0.5
  top_p: 0.9
  repetition_penalty: 1.1
  seed: 0
