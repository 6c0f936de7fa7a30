import json


def save_problems(folder, worked_examples=8):
    """Sums in GSM8K's format."""
    for split, numbers in (("test", range(3)), ("train", range(10, 10 + worked_examples))):
        rows = (
            {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"}
            for n in numbers
        )
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
