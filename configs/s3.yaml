# Reads and writes S3, so any cluster can run it:
#   draftline submit configs/s3.yaml --address http://127.0.0.1:8265
# Credentials never go here. Each node finds them as AWS's tools do, and AWS_ENDPOINT_URL names another store.
model:
  name: Qwen/Qwen3-8B

input:
  paths: [s3://my-bucket/prompts/]

output:
  path: s3://my-bucket/results/

decoding:
  temperature: 0.7
  max_tokens: 1024

cluster:
  actors: 4
  gpus_per_actor: 1
