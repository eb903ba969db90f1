"""`pm.sample`, on symgraph."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pymc as pm
import pytensor
from pymc.backends.arviz import patch_nutpie_idata
from pymc.exceptions import SamplingError
from pymc.progress_bar import NutpieProgressBarManager
from pymc.sampling.parallel import _cpu_count
from pymc.util import get_random_generator
from threadpoolctl import threadpool_limits

from symgraph.pymc.compiled import CompiledModel, compile
from symgraph.pymc.density import NotForNutsError
from symgraph.pymc.linker import MODE
from symgraph.pymc.traces import PLAIN_SETTINGS, sample_directly
from symgraph.pymc.translation import UnsupportedTypeError

_log = logging.getLogger("pymc")

# With nutpie, `pm.sample` too takes these and has no use for them.
_FOR_STEP_METHODS = {
    "jitter_max_retries",
    "n_init",
    "compute_convergence_checks",
    "keep_warning_stat",
    "mp_ctx",
}
# Any other value of one of these needs PyMC's own sampler.
_DEFAULTS = {"step": None, "init": "auto", "trace": None, "callback": None, "return_inferencedata": True}


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    model: Any = None,
    nuts_sampler: str | None = None,
    **options: Any,
) -> Any:
    """Draw from a model's posterior. It takes the arguments of `pm.sample`, and returns what that returns.

    nutpie samples a continuous model. A model with discrete variables, or an option that nutpie lacks,
    goes to PyMC's own step methods. symgraph compiles the functions for both.
    """
    model = pm.modelcontext(model)
    common: dict[str, Any] = {"tune": tune, "chains": chains, "cores": cores, "random_seed": random_seed}
    if nuts_sampler not in (None, "nutpie", "pymc"):
        raise ValueError(f'nuts_sampler must be "nutpie" or "pymc", not {nuts_sampler!r}')
    for mode in (options.get("backend"), (options.get("compile_kwargs") or {}).get("mode")):
        if mode not in (None, MODE) and str(mode).upper() != "SYMGRAPH":
            raise ValueError("symgraph is the back end here; to choose another, call pm.sample")
    for name, count in {"chains": chains, "cores": cores}.items():
        if count is not None and count < 1:  # nutpie would wait for ever
            raise ValueError(f"{name} must be at least 1, not {count}")
    if nuts_sampler != "pymc":
        try:
            rest = _options_for_nutpie(options)
            if not model.free_RVs:
                raise NotForNutsError("the model has no free variables")
            compiled = compile(
                model, initvals=rest.pop("initvals", None), var_names=rest.pop("var_names", None)
            )
            return _sample_by_nutpie(compiled, draws, **common, **rest)
        except (NotForNutsError, UnsupportedTypeError) as error:
            if nuts_sampler == "nutpie":
                raise ValueError(f"nutpie cannot sample this: {error}") from None
    with pytensor.config.change_flags(mode=MODE):  # the trace and some step methods take no mode
        return pm.sample(draws, model=model, nuts_sampler="pymc", **common, **options)


def _options_for_nutpie(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, default in _DEFAULTS.items():
        if options.get(name, default) != default:
            raise NotForNutsError(f"it has no {name}")
    if not isinstance(options.get("initvals") or {}, Mapping):
        raise NotForNutsError("it takes one dict of initvals for all chains")
    unused = {*_DEFAULTS, *_FOR_STEP_METHODS, "backend", "compile_kwargs"}
    return {name: value for name, value in options.items() if name not in unused}


def _nuts_settings(*given: Mapping[str, Any] | None) -> dict[str, Any]:
    names: Sequence[str] = [name for each in given for name in each or ()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} was given twice")
    settings = {name: value for each in given for name, value in (each or {}).items()}
    if not 0 < settings.get("target_accept", 0.8) < 1:
        raise ValueError(f"target_accept must be between 0 and 1, not {settings['target_accept']}")
    return {"maxdepth" if name == "max_treedepth" else name: value for name, value in settings.items()}


@contextmanager
def _explaining_failures(compiled: CompiledModel) -> Iterator[None]:
    """nutpie knows only an error code."""
    try:
        yield
    except BaseException as error:  # a Rust panic is no Exception
        if "All initialization points failed" in f"{error} {error.__context__}":
            names = [x.name for x in compiled.model.value_vars]
            start = dict(zip(names, compiled._initial_point(0), strict=True))
            try:
                compiled.model.check_start_vals(start, mode=MODE)  # it names the variables at fault
            except SamplingError as explained:
                raise explained from None
        raise


def _sample_by_nutpie(
    compiled: CompiledModel,
    draws: int,
    *,
    tune: int | None,
    chains: int | None,
    cores: int | None,
    random_seed: Any,
    target_accept: float | None = None,
    nuts: Mapping[str, Any] | None = None,
    nuts_sampler_kwargs: Mapping[str, Any] | None = None,
    progressbar: Any = True,
    progressbar_theme: Any = None,
    quiet: bool = False,
    discard_tuned_samples: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    blas_cores: int | str | None = "auto",
    **unknown: Any,
) -> Any:
    if unknown:
        raise TypeError(f"sample() has no option {', '.join(unknown)}; those of NUTS go in nuts={{...}}")
    model, extras = compiled.model, dict(idata_kwargs or {})
    keeps_transformed = extras.pop("include_transformed", False)
    likelihoods = extras.pop("log_likelihood", False)
    if extras:
        _log.warning(f"nutpie ignores {', '.join(extras)} in idata_kwargs")
    settings = _nuts_settings(
        nuts, nuts_sampler_kwargs, None if target_accept is None else {"target_accept": target_accept}
    )
    cores = min(4, _cpu_count()) if cores is None else cores
    chains = max(2, cores) if chains is None else chains
    if not quiet:
        _log.info(f"NUTS[nutpie, symgraph]: {model.free_RVs}")
    progress = NutpieProgressBarManager(
        chains=chains,
        draws=draws,
        progressbar=False if quiet else progressbar,
        progressbar_theme=progressbar_theme,
    )
    options = {
        "draws": draws,
        "tune": 1 if tune == 0 else tune,  # nutpie needs one step
        "chains": chains,
        "cores": min(cores, chains),
        "seed": int(get_random_generator(random_seed).spawn(1)[0].integers(2**30)),
        "save_warmup": not discard_tuned_samples,
        "progress_callback": progress.update,
    }
    with (
        _explaining_failures(compiled),
        progress,
        threadpool_limits(1 if blas_cores == "auto" else blas_cores, "blas"),
    ):
        if settings.keys() <= PLAIN_SETTINGS and not keeps_transformed:
            trace = sample_directly(compiled, **options, **settings)
        else:
            import nutpie

            started, own = time.time(), {"store_unconstrained": keeps_transformed, "progress_bar": False}
            trace = nutpie.sample(compiled, **options, **own, **settings)
            patch_nutpie_idata(trace, model, sampling_time=time.time() - started)
    if likelihoods:
        names = None if likelihoods is True else likelihoods
        pm.compute_log_likelihood(
            trace, var_names=names, model=model, progressbar=False, compile_kwargs={"mode": MODE}
        )
    return trace
