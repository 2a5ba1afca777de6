# The two best of four beams for each row of a CSV file, with the prompt made by a template.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
input:
  paths: [examples/sentences.csv]
  template: "Rewrite this sentence to sound {{ tone }}: {{ sentence }}"
output:
  path: out/beam
decoding:
  strategy: beam
  num_beams: 4
  n: 2
  max_tokens: 48
  no_repeat_ngram_size: 3
