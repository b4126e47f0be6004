from pathlib import Path

from helm.dashboards.pages import dashboards

for file, text in dashboards().items():
    (Path(__file__).parents[1] / "pi0-serve/files/dashboards" / file).write_text(text)
