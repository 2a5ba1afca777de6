# From raw problems to a dataset: drop copies and test questions, keep right answers, and choose the best of them.
#   draftline run configs/curated.yaml
#   draftline publish out/curated --format messages --split validation=0.2 --to out/curated-dataset
# It takes GSM8K as it stands too, whose gold answers follow ####: add --input train.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/problems.jsonl]
output:
  path: out/curated
steps:
  - {name: unique, kind: dedup, text: input.question}
  - {name: clean, kind: decontaminate, text: input.question, against: examples/held_out.jsonl}
  - name: solve
    template: "{{ question }} Work it out briefly, and end with the number."
    decoding: {n: 2, temperature: 0.8, max_tokens: 192}
    keep: finish_reason = 'stop' AND math_equal(content, input.answer)
    until: {kept: 2, max_n: 8}
  # For each problem, the right answer that the model finds most likely.
  - {name: best, kind: select, by: score, per: root_id, top: 1}
