"""A task that a tiny model can learn."""

ROWS = [{"prompt": f"say {number}", "answer": str(number)} for number in range(20)]


def vowels(completions, **_):
    return [sum(letter in "aeiou" for letter in text) / 8 for text in completions]


def timeless(rows):
    return [{key: value for key, value in row.items() if "time" not in key} for row in rows]
