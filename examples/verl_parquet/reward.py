"""A reward function as verl's `custom_reward_function` takes it."""

import re


def compute_score(data_source, solution_str, ground_truth, extra_info=None, format_score=0.0):
    answers = re.findall(r"####\s*(\d[\d,]*)", solution_str)
    said = answers[-1].replace(",", "") if answers else None
    is_right = said == ground_truth
    return {"score": 1.0 if is_right else format_score * bool(answers), "acc": is_right, "pred": said}
