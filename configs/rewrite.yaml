# Rewrite long texts: cut each into chunks, rewrite every chunk, and join the results in order.
#   draftline run configs/rewrite.yaml
#   draftline export out/rewrite --format table --column text=rewritten --to articles.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/articles.jsonl]
output:
  path: out/rewrite
steps:
  - name: chunk
    kind: explode
    items: split_text(input.text, 500)
    columns:
      chunks: count(*) OVER (PARTITION BY id)
  - name: plain
    template: "Rewrite this in simple words, and add nothing:\n\n{{ chunk.item }}"
    decoding: {temperature: 0.5, max_tokens: 256}
    until: {kept: 1, max_n: 3}
  - name: joined
    kind: gather
    by: input
    columns:
      rewritten: string_agg(content, chr(10) || chr(10))
      is_whole: count(*) = max(chunks)
    keep: is_whole # an article that lost a chunk is dropped
