# Score each row's continuations and generate nothing. `index` is the continuation's place in its list.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
input:
  paths: [examples/choices.jsonl]
  chat: false
  continuation_column: options
output:
  path: out/score
decoding:
  strategy: score
