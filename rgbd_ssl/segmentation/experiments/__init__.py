"""The hyperparameter search and the robustness study."""
