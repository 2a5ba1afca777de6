# Rejection sampling: draw answers until two are right, and keep those.
#   draftline run configs/rejection.yaml
#   draftline export out/rejection --format messages --unique --to sums.jsonl
# It takes GSM8K as it stands too, whose gold answers follow ####: add --input train.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/sums.jsonl]
output:
  path: out/rejection
steps:
  - name: solve
    template: "{{ question }} Work it out briefly, and end with the number."
    decoding: {n: 2, temperature: 0.8, max_tokens: 256}
    keep: finish_reason = 'stop' AND math_equal(content, split_part(input.answer, '####', -1))
    until: {kept: 2, max_n: 8}
