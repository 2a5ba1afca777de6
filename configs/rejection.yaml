# Rejection sampling: draw answers until two are right, and keep those.
#   draftline run configs/rejection.yaml
#   draftline export out/rejection --format messages --unique --to sums.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/sums.jsonl]
output:
  path: out/rejection
steps:
  - name: solve
    template: "{{ question }} Answer in one or two sentences, and end with the number."
    decoding: {n: 2, temperature: 0.8, max_tokens: 64}
    columns:
      guess: regexp_extract(content, '(\d+)\D*$', 1)
    keep: finish_reason = 'stop' AND guess = input.answer
    until: {kept: 2, max_n: 8}
