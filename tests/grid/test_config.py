from pathlib import Path

import pytest

from pair_agent.errors import PairError
from pair_agent.grid.config import GridConfig

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("grid_*.yaml"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_recipe_survives_being_saved_and_loaded(recipe, tmp_path):
    config = GridConfig.load(recipe)
    config.save(tmp_path / "settings.yaml")
    assert GridConfig.load(tmp_path / "settings.yaml").model_dump() == config.model_dump() != GridConfig().model_dump()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"density": 0.9}, "--density 0.9"),
        ({"controls": ["normal", "normal"]}, "twice"),
        ({"min_distance": 201}, "--max-steps"),
        ({"start_size": 13}, "exceeds --size"),
        ({"demote_below": 0.9}, "exceeds --promote-above"),
        ({"on_regression": "strengthen"}, "needs --ewc"),
        ({"replay_priorities": True}, "needs --replay"),
        ({"env": "CartPole-v1", "density": 0.1}, "--density is for GridWorld"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, message):
    with pytest.raises(PairError, match=message):
        GridConfig(**settings)
