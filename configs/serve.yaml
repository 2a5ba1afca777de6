# draftline serve configs/serve.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

decoding: # for requests that do not say
  max_tokens: 512

serve:
  model_name: smol
  replicas: 1
  queue_limit: 128
