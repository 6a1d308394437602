import re
from pathlib import Path


def test_the_readme_example_draws_a_token():
    (example,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S
    )
    names = {}
    exec(example, names)
    assert names["tokens"].item() in names["logits"][0].topk(52).indices
