# Rejection sampling: draw answers until one is right, and keep the right ones.
#   draftline run configs/rejection.yaml
#   draftline export out/rejection --format messages --to sums.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
input: {paths: examples/sums.jsonl}
output: {path: out/rejection}
steps:
  - name: solve
    template: "{{ question }} Answer in one sentence."
    decoding: {n: 2, temperature: 0.7, max_tokens: 64}
    keep: finish_reason = 'stop' AND math_equal(content, input.answer)
    until: {kept: 1, max_n: 8}
