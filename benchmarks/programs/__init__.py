"""The programs that are raced, in three suites."""

from benchmarks.programs import learning, physics, statistics, steps
from benchmarks.workload import rng

_SUITES = {
    "steps": [
        *(steps.xor, steps.mlp_small, steps.mlp_wide, steps.tsne, steps.kernel, steps.layer_norm),
        *(steps.gru, steps.lenet, steps.odd_mlp_float64, steps.mmd_float64, steps.mixture),
        *(steps.attention, steps.small_rnn, steps.log_density_float64, steps.embedding),
    ],
    "models": [
        *(learning.transformer, learning.resnet, learning.depthwise, learning.lstm, learning.messages),
        *(learning.big_products, learning.kernel_sums, learning.sliced_transport),
        *(statistics.full_mixture, statistics.hierarchical, statistics.counts, statistics.kalman),
        *(statistics.gp_small, statistics.gp_large, statistics.small_solves),
        *(physics.bundle, physics.ode, physics.waves, physics.physics_net),
    ],
    "further": [
        *(learning.autoencoder, learning.contrastive, learning.coupling_flow, learning.recommender),
        *(learning.denoiser, learning.tensor_factors),
        *(statistics.hidden_markov, statistics.survival, statistics.item_response, statistics.sparse_gp),
        *(physics.atoms, physics.elastic_sheet, physics.total_variation, physics.sinkhorn),
    ],
}
SUITES = {suite: [program.__name__ for program in programs] for suite, programs in _SUITES.items()}
PROGRAMS = {program.__name__: program for programs in _SUITES.values() for program in programs}


def make(name, *sizes):
    """The workload, with the same arrays in every process."""
    rng.seed(0)
    return PROGRAMS[name](*sizes)
