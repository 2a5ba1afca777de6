# Tested code: write a function, run it against the row's tests in the sandbox, and keep it only if they pass.
#   draftline run configs/code.yaml
#   draftline export out/code --format messages --unique --to code.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/exercises.jsonl]
output:
  path: out/code
steps:
  - name: write
    template: "Write a Python function `{{ signature }}` that {{ task }}. Give only the code, in one code block."
    decoding: {n: 2, temperature: 0.7, max_tokens: 160}
    columns:
      code: regexp_extract(content, '(?s)```(?:python)?\n(.*?)```', 1)
      # The tests come last, and `ok` is true only if the program reaches its end.
      tested: run_python(code || chr(10) || input.tests)
    keep: finish_reason = 'stop' AND tested.ok
    until: {kept: 1, max_n: 6}
