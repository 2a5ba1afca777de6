# Tool use: the model calls a calculator and reads its result. Runs that reach the right answer that way are kept.
#   draftline run configs/tools.yaml --functions configs/tools.py
#   draftline export out/tools --format messages --to tools.jsonl
model: ibm-granite/granite-4.0-350m
input:
  paths: [examples/arithmetic.jsonl]
output:
  path: out/tools
steps:
  - name: solve
    template: "{{ question }} Use the calculator."
    call_tools: [calculator]
    max_turns: 4
    decoding: {temperature: 0.7, max_tokens: 128}
    keep: finish_reason = 'stop' AND len(tool_calls) > 0 AND math_equal(content, input.answer)
    until: {kept: 1, max_n: 4}
