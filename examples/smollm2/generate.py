"""Asks an exported chat model a question: python generate.py FOLDER [QUESTION]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

logging.disable_progress_bar()
folder = sys.argv[1]
question = sys.argv[2] if len(sys.argv) > 2 else "What does os.rmdir do?"
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
answer = model.generate(**prompt, max_new_tokens=128, do_sample=False)[0, prompt["input_ids"].shape[1] :]
print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}")
if answer[-1] != tokenizer.eos_token_id:
    print(f"(cut off after {len(answer)} tokens)")
