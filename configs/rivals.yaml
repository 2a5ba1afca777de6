# Two models answer each question, a judge sees both replies, and the export pairs the better with the worse.
#   draftline run configs/rivals.yaml
#   draftline export out/rivals --format preference --reply pair --by p_better --to pairs.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/sums.jsonl]
output:
  path: out/rivals
decoding: {temperature: 0.7}
steps:
  - name: small
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    template: "{{ question }} Work it out briefly."
  - name: large
    from: input
    template: "{{ question }} Work it out briefly."
  - name: pair
    kind: union
    from: [small, large]
    columns:
      rival: coalesce(lead(content) OVER (PARTITION BY id), lag(content) OVER (PARTITION BY id))
    keep: rival IS NOT NULL
  - name: judge # each reply is Answer A once, so that a liking for the first place favours neither
    template: |-
      Question: {{ question }}

      Answer A: {{ pair.content }}

      Answer B: {{ pair.rival }}

      Which answer is better? Reply A or B.
    decoding: {strategy: score}
    continuations: ["A", "B"]
    columns:
      p_better: exp(logprob) / sum(exp(logprob)) OVER (PARTITION BY id)
    keep: index = 0
