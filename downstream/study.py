"""Rerun the study of Benschop's thesis, comparing this project's segmenter with the thesis's models.

python downstream/study.py [--config study_thesis]
"""

from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.segmentation.experiments.study import StudySettings, run_study


@exit_on_user_error()
def main() -> None:
    run_study("study", parse_settings(StudySettings))


if __name__ == "__main__":
    main()
