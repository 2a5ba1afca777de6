# Captions: describe each image several times, have a judge look at the image and rate each, and keep the best.
#   draftline run configs/captions.yaml
#   draftline export out/captions --format messages --to captions.parquet
#   draftline report out/captions
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_options: {do_image_splitting: false} # one tile for each image, where the default has up to 17
input:
  paths: [examples/shapes.jsonl] # its `image` column holds paths, relative to that file
output:
  path: out/captions
steps:
  - name: caption
    template: "<image>Describe this image in one short sentence."
    decoding: {n: 4, temperature: 0.8, max_tokens: 60}
  - name: judge # give it a `model` of its own for a stronger judge
    template: |-
      <image>Caption: {{ caption.content | trim }}

      Does the caption describe this image correctly? Answer Yes or No.
    decoding: {strategy: score}
    continuations: [" Yes", " No"]
    columns:
      p_yes: exp(logprob) / sum(exp(logprob)) OVER (PARTITION BY id)
    keep: index = 0
  - {name: best, kind: select, by: judge.p_yes, top: 1, per: root_id}
