# A conversation of three turns. The model also plays the user, who asks the second question.
#   draftline run configs/conversation.yaml
#   draftline export out/conversation --format messages --to chats.jsonl
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  paths: [examples/topics.csv]
  system: You are a science teacher. Answer in one short sentence.
output:
  path: out/conversation
decoding: {temperature: 0.7, max_tokens: 80}
steps:
  - name: first
    template: "Explain {{ topic }}."
    until: {kept: 1, max_n: 3}
  - name: ask
    system: You are a curious pupil.
    template: "Your teacher said: {{ first.content }}\nAsk one short question about that."
    decoding: {regex: "(Why|How|What) [A-Za-z ,']{10,80}\\?"}
  - name: second
    history: first
    template: "{{ ask.content }}"
    until: {kept: 1, max_n: 3}
  - name: third
    history: second
    template: Give me an everyday example.
    until: {kept: 1, max_n: 3}
