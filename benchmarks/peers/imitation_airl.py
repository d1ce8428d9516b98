"""imitation's AIRL, with the settings that the discrete and the continuous benchmarks share."""

from typing import Any

from imitation.algorithms.adversarial.airl import AIRL
from imitation.rewards.reward_nets import BasicShapedRewardNet
from imitation.util import networks


def airl(episodes: Any, envs: Any, learner: Any, logger: Any) -> AIRL:
    """Return a trainer that fits a reward to `episodes`, while `learner` plays in `envs`."""
    reward = BasicShapedRewardNet(
        envs.observation_space, envs.action_space, normalize_input_layer=networks.RunningNorm
    )
    return AIRL(
        demonstrations=episodes,
        demo_batch_size=1024,
        gen_replay_buffer_capacity=2048,
        n_disc_updates_per_round=4,
        venv=envs,
        gen_algo=learner,
        reward_net=reward,
        allow_variable_horizon=True,
        custom_logger=logger,
    )
