# Teaches a small chat model to answer as Python's documentation does. make_chats.py writes the rows.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chats.jsonl
eval_fraction: 0.03
eval_every: 4
global_batch_size: 12
steps: 8
optimizer: {lr: 1.0e-4, warmup_steps: 1, schedule: cosine, min_lr: 2.0e-5}
