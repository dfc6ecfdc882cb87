"""Writes questions about Python's standard library to chats.jsonl. The answers are the library's own docstrings."""

import importlib
import inspect
import json
from pathlib import Path

MODULES = ["base64", "calendar", "difflib", "heapq", "inspect", "itertools", "math", "os", "shutil", "statistics"]
QUESTIONS = ["What does {} do?", "Explain {} to me.", "What is {} for in Python?"]
MOST_WORDS = 90

answers = {}
for module in map(importlib.import_module, MODULES):
    for name, function in inspect.getmembers(module, inspect.isroutine):
        paragraphs = [" ".join(each.split()) for each in (inspect.getdoc(function) or "").split("\n\n")]
        answer = "\n\n".join(each for each in paragraphs[:2] if each.endswith(".") and ">>>" not in each)
        if not name.startswith("_") and 5 <= len(answer.split()) <= MOST_WORDS:
            answers[f"{module.__name__}.{name}"] = answer

with Path(__file__).with_name("chats.jsonl").open("w", encoding="utf-8") as file:
    for index, (name, answer) in enumerate(answers.items()):
        question = QUESTIONS[index % len(QUESTIONS)].format(name)
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        print(json.dumps({"messages": messages}), file=file)
