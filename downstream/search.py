"""Search a segmenter's learning rate, weight decay, schedule and batch size with Optuna.

python downstream/search.py --data.path LABELLED [any setting of segmentation.py]
"""

from dataclasses import dataclass

from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.segmentation.experiments.search import SearchSettings, run_search


@dataclass(frozen=True)
class Settings(SearchSettings):
    """Search a segmenter's hyperparameters with Optuna, scoring each trial on held-out training frames."""


@exit_on_user_error()
def main() -> None:
    run_search("search", parse_settings(Settings))


if __name__ == "__main__":
    main()
