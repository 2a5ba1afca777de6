# Preference pairs: write several answers, have a judge rate each, and pair the best with the worst.
#   draftline run configs/preference.yaml
#   draftline export out/preference --format preference --reply answer --by p_yes --to pairs.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/topics.csv]
output:
  path: out/preference
steps:
  - name: answer
    template: "In one sentence, explain {{ topic }}."
    decoding: {n: 4, temperature: 0.9, max_tokens: 80}
  - name: judge # give it a `model` of its own for a stronger judge
    template: |-
      Here is an explanation of {{ topic }}:

      {{ answer.content }}

      Is it correct and clear? Answer Yes or No.
    decoding: {strategy: score}
    continuations: ["Yes", "No"]
    columns:
      p_yes: exp(logprob) / sum(exp(logprob)) OVER (PARTITION BY id)
    keep: index = 0
