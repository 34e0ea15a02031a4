"""A model for `transformers serve`, and its greedy answer to one message."""

from tiny import llama, report, sentences
from transformers import pipeline

model, messages = llama(), [{"role": "user", "content": sentences(1)[0]}]
(chat,) = pipeline("text-generation", model)(messages, max_new_tokens=6, do_sample=False)
report(model=model, messages=messages, answer=chat["generated_text"][-1]["content"])
