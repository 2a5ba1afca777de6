# A model behind a URL answers each question twice, and then checks its own answers. Point `url` and `name` at any
# OpenAI-compatible server. Every reply is paid for once, however often the job is stopped and resumed.
#   export TEACHER_API_KEY=...
#   draftline try configs/teacher.yaml --rows 2
#   draftline run configs/teacher.yaml
#   draftline export out/teacher --format messages --reply answer --to train.jsonl
model:
  name: Qwen/Qwen3-32B
  api:
    url: http://127.0.0.1:8000/v1
    key_env: TEACHER_API_KEY # remove this for a server that needs no key
    max_total_tokens: 5000000
input:
  paths: [examples/sums.jsonl]
output:
  path: out/teacher
decoding: {max_tokens: 4096}
steps:
  - name: answer
    template: "{{ question }} Work it out step by step."
    decoding: {n: 2, temperature: 0.7}
  - name: check
    template: |-
      Question: {{ question }}

      Answer: {{ answer.content }}

      Is this answer correct? Reply in JSON.
    decoding:
      temperature: 0
      json_schema:
        type: object
        properties: {correct: {type: boolean}}
        required: [correct]
        additionalProperties: false
    keep: finish_reason = 'stop' AND CAST(json_extract(content, '$.correct') AS BOOLEAN)
