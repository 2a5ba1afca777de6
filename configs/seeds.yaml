# From seeds to a set of questions and answers: each seed gives a list of questions, and each question its own row.
#   draftline run configs/seeds.yaml
#   draftline export out/seeds --format messages --to questions.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  seeds:
    rows: 4
    columns:
      topic: {paths: examples/topics.csv, column: topic}
      asker: {values: [a child, a student], weights: [1, 3]}
output:
  path: out/seeds
decoding: {temperature: 0.7}
steps:
  - name: ask
    template: "Write three short questions that {{ asker }} might ask about this: {{ topic }}. Give them as a JSON list."
    decoding:
      json_schema:
        type: array
        minItems: 3
        maxItems: 3
        items: {type: string, pattern: "^(Why|How|What) [A-Za-z ,']{10,90}\\?$"}
  - name: each
    kind: explode
    items: from_json(content, '["VARCHAR"]')
  - name: reply
    system: You are a science teacher. Answer in one or two sentences.
    template: "{{ each.item }}"
