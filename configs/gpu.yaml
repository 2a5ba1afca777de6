# Four samples for each prompt, with one engine on each GPU of this machine:
#   draftline run configs/gpu.yaml --input prompts.jsonl
model:
  name: Qwen/Qwen3-8B
  max_length: 8192

input:
  paths: [prompts.jsonl]

output:
  path: out/gpu

decoding:
  n: 4
  temperature: 0.7
  top_p: 0.95
  max_tokens: 1024

engine:
  backend: auto # vLLM if it is installed, and otherwise native. On vLLM, a row can change with its batch

cluster:
  gpus_per_actor: 1
