"""Values recorded from verl, Trinity-RFT, AReaL and AReaLite, through sapwood's own code.

`PEER_VALUES` names another file with the same ids. Where a peer's convention is only a quirk, it is converted here.
"""

import json
import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import sapwood as sw
from sapwood import advantages, correction, functional, losses
from sapwood.correction import Reject, Reweight
from tests.support.objectives import Result

RECORDED = json.loads(
    Path(os.environ.get("PEER_VALUES") or Path(__file__).parents[1] / "fixtures/peer_values.json").read_text()
)
CASES = {case["id"]: case for case in RECORDED["cases"]}


class Case:
    def __init__(self, recorded):
        self.peer, self.name, self.params = recorded["peer"], recorded["name"], recorded["params"]
        self._bind = recorded.get("bind", {})
        self.mask = self["mask"] != 0
        self.rows, self.width = self.mask.shape

    def __getitem__(self, name):
        return np.array(RECORDED["inputs"][self._bind.get(name, name)])

    def settings(self, **spellings):
        """sapwood's keywords, each from the first of the peers' spellings that the case has."""
        found = {
            ours: [self.params[name] for name in theirs.split() if self.params.get(name) is not None]
            for ours, theirs in spellings.items()
        }
        return {ours: values[0] for ours, values in found.items() if values}

    def batch(self, *names, **arrays):
        arrays = {name: self[name] for name in names} | {"mask": self.mask} | arrays
        if self.params.get("use_is_weights"):
            arrays["is_weights"] = self["is_weights"]
        return sw.Rollouts.from_rows(
            {"prompt": [1, row], "response": [2] * length}
            | {name: x[row, :length] if x.ndim == 2 else x[row].item() for name, x in arrays.items()}
            for row, length in enumerate(self["lengths"])
        )

    def padded(self, batch, scored):
        """[B, T] from one value for each of the batch's scored tokens."""
        padded = np.zeros(self.mask.shape)
        padded[batch.scored_rows, batch.scored_positions] = scored
        return padded

    def column(self, batch, name):
        return self.padded(batch, batch.flat(name)[batch.mask])

    def row_means(self, padded):
        return ((padded * self.mask).sum(1) / self.mask.sum(1).clip(min=1))[self.mask.any(1)]

    @property
    def aggregate(self):
        mode = self.params.get("loss_agg_mode", "token-mean")
        if mode != "seq-mean-token-sum-norm":
            return {"aggregate": mode}
        # verl divides by the padded width, and Trinity does not divide by the rows.
        width = self.width / self.mask.any(1).sum() if self.peer == "trinity" else self.width
        return {"aggregate": mode, "norm_length": self.params.get("loss_scale_factor") or width}

    @property
    def scale(self):
        """Trinity counts rows with nothing scored."""
        counts_empty = self.peer == "trinity" and self.aggregate["aggregate"].endswith(("token-sum", "token-mean"))
        return float(self.mask.any(1).mean()) if counts_empty and "seq" in self.aggregate["aggregate"] else 1.0

    def run(self, loss, batch, wrt="log_probs"):
        result = Result(self.scale * loss, batch)
        assert result.metrics["loss"] == pytest.approx(result.loss, rel=1e-12, abs=1e-14)
        return result, {"loss": result.loss, "grad": self.padded(batch, result.gradients[wrt])}


def aggregate(case):
    loss, batch = -losses.SFT(**case.aggregate), case.batch("log_probs")
    if "dp_size" not in case.params:
        return case.run(loss, batch)[1]
    # Global counts belong to verl's protocol.
    leaf = torch.tensor(case["log_probs"], requires_grad=True)
    lengths = case["lengths"]
    output = torch.cat([torch.cat([leaf.new_zeros(1), leaf[i, :n], leaf.new_zeros(1)]) for i, n in enumerate(lengths)])
    attended = np.hstack([np.ones((case.rows, 2)), np.arange(case.width) < lengths[:, None]])
    data = {
        "prompts": torch.ones(case.rows, 2).long(),
        "responses": torch.ones(case.mask.shape).long(),
        "attention_mask": torch.tensor(attended),
        "response_mask": torch.tensor(case.mask),
    }
    value, _ = sw.integrations.verl.loss_function(loss)({"log_probs": output}, data | case.params)
    return {"loss": value.item(), "grad": torch.autograd.grad(value, leaf)[0].numpy()}


CLIP = {
    "clip_low": "clip_ratio_low clip_range_low epsilon_low eps_clip",
    "clip_high": "clip_ratio_high clip_range_high epsilon_high eps_clip_higher eps_clip",
}
DUAL_CLIP = CLIP | {"dual_clip": "clip_ratio_c c_clip"}
TAUS = {"tau_pos": "tau_pos", "tau_neg": "tau_neg"}
SPELLINGS = {
    "vanilla": DUAL_CLIP,
    "ppo": DUAL_CLIP,
    "gspo": CLIP,
    "geo_mean": CLIP,
    "cispo": CLIP,
    "dppo_tv": CLIP | {"ratio_cap": "clip_ratio_c"},
    "dppo_kl": CLIP | {"ratio_cap": "clip_ratio_c"},
    "sapo": TAUS,
    "clip_cov": CLIP | {"fraction": "clip_cov_ratio", "cov_low": "clip_cov_lb", "cov_high": "clip_cov_ub"},
    "kl_cov": {"fraction": "kl_cov_ratio", "coefficient": "ppo_kl_coef"},
    "dro": {"beta": "dro_beta"},
    "opmd": {"tau": "tau"},
    "topr": {"threshold": "advantage_threshold"},
    "sppo": {"epsilon": "epsilon"},
    "sft_phi": {"cutoff": "cutoff_prob"},
    "rec": CLIP
    | {"ring_low": "epsilon_low_prime", "ring_high": "epsilon_high_prime", "temperature": "temp"}
    | {"regularizer": "regularizer", "regularizer_coefficient": "regularizer_coef"},
}
METRICS = {
    "clip_fraction": "pg_clipfrac",
    "dual_clip_fraction": "pg_clipfrac_lower",
    "approx_kl": "ppo_kl approx_kl",
    "ratio": "avg_ratio ratio/mean",
    "coefficient": "avg_alpha",
    "gate": "avg_soft_gate",
    "drifted_fraction": "seq_mask/masked_tokens",
    "loss": "pg_loss opmd_loss sft_loss sft_is_loss sft_phi_loss topr_loss cispo_loss sapo_loss",
}


def peer_metrics(metrics, term, prefix=""):
    named = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0}  # peers report these for losses that have no clip
    for ours, theirs in METRICS.items():
        if f"{term}/{ours}" in metrics:
            named |= dict.fromkeys(theirs.split(), metrics[f"{term}/{ours}"])
    return {prefix + name: value for name, value in named.items()}


def policy_batch(case, *more, **arrays):
    return case.batch("log_probs", "old_log_probs", "advantages", *more, **arrays)


def named_loss(case):
    params, settings, arrays = case.params, case.settings(**SPELLINGS.get(case.name, {})) | case.aggregate, {}
    if (case.peer, case.name) in {("verl", "sapo"), ("verl", "geo_mean")}:  # they ignore the mode
        settings |= {"aggregate": "seq-mean-token-mean", "norm_length": None}
    if params.get("enable_sequence_masking"):
        settings["max_row_kl"] = params["delta_sequence_masking"]
    if params.get("fallback_to_policy_gradient"):
        arrays["old_log_probs"] = case["log_probs"]
    if params.get("enable_mask_clip"):
        settings |= case.settings(mask_low="mask_clip_range_low", mask_high="mask_clip_range_high")
    if case.name == "rec":
        weights = {"importance_sampling": "token-ratio", "gspo_importance_sampling": "ratio"}
        settings["weight"] = weights.get(params["weight"], params["weight"])
        settings["clip"] = params["clip_mode"].removeprefix("gspo-")
        if params["clip_mode"].startswith("gspo-"):
            settings |= {"ratio": "sequence", "aggregate": "seq-mean-token-mean"}
    loss, batch = losses.NAMED[case.name](**settings), policy_batch(case, **arrays)
    result, got = case.run(loss, batch)
    own = {name.split("/")[1]: value for name, value in result.metrics.items() if "/" in name}
    metrics = peer_metrics(result.metrics, loss.name) | {"unmasked_frac": 1 - own.get("masked_fraction", 0)}
    if "approx_kl" in own:
        moved = -case.padded(batch, result.statistics[f"{loss.name}/approx_kl"])
        metrics["ppo_kl_seq"] = metrics["seq_mask/mean_sequence_kl"] = -case.row_means(moved).mean()
    if case.name == "clip_cov":
        metrics["pg_clipfrac"] = own["selected_fraction"]
    if case.name == "kl_cov":
        metrics["ppo_kl"] = own["abs_log_ratio"]
    if case.name == "geo_mean":  # verl counts both sides of the clip, though only one has any effect
        outside = (moved < -loss.clip_low) | (moved > loss.clip_high)
        metrics["pg_clipfrac"] = (outside & (case["advantages"] > 0))[case.mask].mean()
        metrics["pg_clipfrac_lower"] = (outside & (case["advantages"] < 0))[case.mask].mean()
    return got | {"metrics": metrics}


def verl_rules(params, **shared):
    rules = []
    if params.get("rollout_is"):
        *low, high = map(float, str(params["rollout_is_threshold"]).split("_"))
        level = {"token": "token", "sequence": "seq-sum"}[params["rollout_is"]]
        bounds = {"low": low[0], "outside": "drop"} if low else {}
        normalize = params.get("rollout_is_batch_normalize", False)
        rules.append(Reweight(level=level, high=high, normalize=normalize, **bounds, **shared))
    tests = params["rollout_rs"].split(",") if params.get("rollout_rs") else []
    thresholds = str(params.get("rollout_rs_threshold")).split(",")
    for test, threshold in zip(tests, thresholds * len(tests), strict=False):
        level, statistic = test.strip().rsplit("_", 1)
        *low, high = map(float, threshold.split("_"))
        # verl's k1 bounds are on sampler / trainer.
        ratio = {"statistic": "ratio", "low": 1 / high, "high": 1 / low[0] if low else high}
        bounds = ratio if statistic == "k1" else {"statistic": statistic, "high": high}
        rules.append(Reject(level=level.replace("_", "-"), **bounds, **shared))
    return rules


def bypass_mode(case):
    batch, rules = policy_batch(case, "rollout_log_probs"), verl_rules(case.params, policy="current")
    if case.params["loss_type"] == "ppo_clip":
        rules = [rule for rule in rules if isinstance(rule, Reject)]
        make = partial(losses.PPO, **case.settings(**DUAL_CLIP))
    else:
        make = losses.REINFORCE
    loss = make(correction=rules, **case.aggregate)
    if any(isinstance(rule, Reject) for rule in rules):  # verl's rejected tokens leave the divisor and the metrics
        kept = Result(loss, batch).statistics[f"{loss.name}/behaviour_kept"]
        batch = batch.with_columns(mask=batch.spread(kept))
        loss = make(correction=[rule for rule in rules if isinstance(rule, Reweight)], **case.aggregate)
    result, got = case.run(loss, batch)
    gap = correction.diagnostics(batch, log_probs=batch.flat("log_probs")[batch.mask])
    return got | {"metrics": {"ppo_kl": gap["sampler/current/kl"]} | peer_metrics(result.metrics, loss.name)}


def areal_rules(rejection):
    if not rejection:
        return []
    by_row, is_ratio = rejection["level"] == "sequence", rejection["metric"] == "ratio"
    level = "seq-mean" if by_row and is_ratio else "token"
    low, high = rejection["lower"], rejection["upper"]
    if rejection["action"] == "clamp":
        return [Reweight(level=level, low=low, high=high)]
    statistic = {"ratio": "ratio", "kl_k1": "ratio", "kl_k2": "k2", "kl_k3": "k3-reverse"}[rejection["metric"]]
    if rejection["metric"] == "kl_k1":
        low, high = (None if bound is None else math.exp(bound) for bound in (low, high))
    judged = f"seq-{rejection['agg']}" if by_row else "token"
    return [Reweight(level=level, high=None), Reject(level=judged, statistic=statistic, low=low, high=high)]


def areal_loss(case):
    settings, arrays = {"aggregate": "token-mean"}, {}
    if case.params.get("importance_sampling_level") == "sequence":
        settings["ratio"] = "sequence"
        arrays["advantages"] = (case["advantages"] * case.mask).sum(1) / case.mask.sum(1).clip(min=1)
    if case.name == "sapo_loss_fn":
        loss = losses.SAPO(**case.settings(**TAUS), **settings)
    elif case.peer == "arealite":
        loss = losses.DecoupledPPO(**case.settings(**DUAL_CLIP, weight_cap="behav_imp_weight_cap"), **settings)
    else:
        rules = areal_rules(case.params.get("rejection_sampling"))
        loss = losses.PPO(**case.settings(**DUAL_CLIP), correction=rules, **settings)
    batch = policy_batch(case, "rollout_log_probs", **arrays)
    result, got = case.run(loss, batch)
    own = {name.split("/")[1]: values for name, values in result.statistics.items()}
    names = {
        "clip_fraction": "clip_mask",
        "dual_clip_fraction": "dual_clip_mask",
        "behaviour_kept": "behave_mask",
        "behaviour_weight": "behave_imp_weight",
    }
    got["stats"] = {theirs: case.padded(batch, own[ours]) for ours, theirs in names.items() if ours in own}
    if "behaviour_kept" in own:
        got["metrics"] = {"filtered_fraction": np.maximum(1 - own["behaviour_kept"], own["bounded_fraction"]).mean()}
    return got


def mix(case):
    params, mu = case.params, case.params.get("mu")
    if case.name == "mix_chord":
        schedule = case.settings(warmup="mu_warmup_steps", decay="mu_decay_steps", peak="mu_peak", valley="mu_valley")
        mu = losses.CHORD.schedule(params["step"], **schedule)
    loss = losses.CHORD(
        mu=mu,
        sampled=losses.PPO(dual_clip=3.0, **case.settings(**CLIP), **case.aggregate),
        expert=losses.SFT(weighting="phi" if params.get("enable_phi_function") else "none", **case.aggregate),
    )
    result, got = case.run(loss, policy_batch(case, "expert"))
    metrics = peer_metrics(result.metrics, "ppo", "usual/") | peer_metrics(result.metrics, "sft", "expert/")
    return got | {"metrics": metrics | {"loss": result.metrics["loss"], "mu": mu}}


def dpo(case):
    rows = np.arange(case.rows)
    batch = case.batch("log_probs", "ref_log_probs", group=rows // 2, chosen=rows % 2 == 0)
    result, got = case.run(losses.DPO(**case.settings(beta="beta", label_smoothing="label_smoothing")), batch)
    return got | {"metrics": result.metrics}


def policy_loss(case):
    special = {"bypass_mode": bypass_mode, "mix": mix, "mix_chord": mix, "dpo": dpo}
    return special.get(case.name, areal_loss if case.peer.startswith("areal") else named_loss)(case)


def kl_term(peer, name, **aggregate):
    estimator = {"kl": "k1", "mse": "k2", "low_var_kl": "k3", "none": "k1"}.get(name, name)
    capped = peer == "areal" or name == "low_var_kl" or (peer == "verl" and estimator.startswith("k3"))
    return float(name != "none") * losses.KL(estimator, cap=10.0 if capped else None, **aggregate)


def kl(case):
    batch = case.batch("log_probs", "ref_log_probs", "old_log_probs")
    term = kl_term(case.peer, case.name, aggregate="token-sum")
    summed, coefficient = Result(term, batch), case.params.get("kl_coef", 1.0)
    result, got = case.run(coefficient * kl_term(case.peer, case.name, **case.aggregate), batch)
    return got | {
        "kl": case.padded(batch, summed.statistics["kl/mean"] * term.terms[0][0]),
        "grad": case.padded(batch, summed.gradient),
        "metrics": {"kl_loss": result.metrics["kl/loss"], "kl_coef": coefficient},
    }


def total_loss(case):
    params, mode = case.params, case.aggregate
    loss = losses.PPO(**case.settings(**DUAL_CLIP), **mode) - params["entropy_coeff"] * losses.Entropy(**mode)
    loss += params["kl_loss_coef"] * kl_term("verl", params["kl_loss_type"], **mode)
    batch = policy_batch(case, "ref_log_probs", "entropy")
    result, got = case.run(loss, batch)
    terms = {f"{name}_loss": result.metrics[f"{name}/loss"] for name in ("entropy", "kl")}
    return got | {
        "grad_entropy": case.padded(batch, result.gradients["entropy"]),
        "metrics": peer_metrics(result.metrics, "ppo") | terms | {"kl_coef": params["kl_loss_coef"]},
    }


def entropy_loss(case):
    term = losses.Entropy(**case.aggregate)
    loss = {"default": term, "mix": term.where(expert=False), "none": 0 * term}[case.name]
    result, got = case.run(case.params["entropy_coef"] * loss, case.batch("entropy", "expert"), "entropy")
    return got | {"metrics": {"entropy_loss": result.metrics["entropy/loss"]}}


def value_loss(case):
    scale, huber = case.params.get("input_scale", 1), 10.0 if case.params.get("loss_fn_type") == "huber" else None
    loss = losses.Value(**case.settings(clip="cliprange_value value_eps_clip"), huber=huber, **case.aggregate)
    batch = case.batch(
        new_values=case["vpreds"] * scale, values=case["values"] * scale, returns=case["returns"] * scale
    )
    result, got = case.run(loss, batch, "new_values")
    return got | {"grad": got["grad"] * scale, "metrics": {"vf_clipfrac": result.metrics["value/clip_fraction"]}}


def kl_reward(case):
    batch, coefficient = case.batch("token_rewards", "old_log_probs", "ref_log_probs"), case.params["kl_coef"]
    return {
        "token_rewards": case.column(advantages.kl_penalty(batch, coefficient, case.name), "token_rewards"),
        "metrics": {"kl": advantages.mean_kl(batch, case.name), "kl_coef": coefficient},
    }


def kl_controller(case):
    control = losses.AdaptiveKL(**case.settings(coefficient="init_kl_coef", target="target_kl", horizon="horizon"))
    coefficients = []
    for observed in case.params["observed_kl"]:
        control = control.updated(observed, case.params["n_steps"])
        coefficients.append(control.coefficient)
    return {"kl_coef": coefficients}


def estimator(case, batch):
    """The case's estimator, with its settings."""
    params, settings = case.params, case.settings
    name = case.name.removesuffix("_verl").removesuffix("_vectorized")
    name = {"ppo": "gae", "reinforceplusplus": "reinforce_pp", "clipb": "grpo", "clipv": "grpo"}.get(name, name)
    grpo = settings(normalize="norm_adv_by_std_in_grpo std_normalize", eps="epsilon", std="std_cal_level")
    grpo |= settings(rank_penalty="rank_penalty", divide_by_steps="enable_step_norm")
    if name == "opmd" and params["opmd_baseline"] == "mean":
        return advantages.grpo(batch, normalize=False)
    if name == "jsd" and params["lambda_coef"] in (0, 1):
        return advantages.distill(batch, coefficient=params["kl_coef"] * (1 - 2 * params["lambda_coef"]))
    components = {f"reward_{k}": weight for k, weight in enumerate(params.get("gdpo_reward_weights") or ())}
    keywords = {
        "grpo": grpo | {"keep_singletons": True},
        "step_wise_grpo": grpo | {"keep_singletons": True},
        "rec": grpo,
        "grpo_passk": grpo,
        "rloo": {"keep_singletons": case.name == "rloo"},
        "gae": settings(gamma="gamma", lam="lam") | {"whiten": True},
        "gdpo": settings(eps="epsilon") | {"weights": components},
        "gpg": settings(norm="f_norm") | {"count": "nonzero"},
        "gigpo": settings(omega="omega", gamma="gamma", eps="epsilon")
        | {"normalize": params.get("fnorm") == "std", "across_groups": True},
    }
    usual = settings(gamma="gamma", tau="tau", shift="baseline_shift", zero_tail="handle_zero_tail")
    usual |= settings(coefficient="kl_coef", teacher_weight="lambda_coef")
    return advantages.NAMED[name](batch, **keywords.get(name, usual))


def advantage(case):
    params = case.params
    arrays = {"reward": case["token_rewards"].sum(1), "reward_baseline": case["reward_baselines"]}
    arrays |= {f"reward_{k}": rewards for k, rewards in enumerate(case["reward_components"])}
    arrays |= {name: case[name] / params.get("temperature", 1) for name in ("old_log_probs", "teacher_log_probs")}
    if case.name in ("step_wise_grpo", "gigpo"):
        arrays |= {"episode": case["run"], "step": case["step"], "state": case["state"]}
    names = "token_rewards", "group", "values", "rollout_log_probs", "sum_pi_squared", "necs"
    batch = estimator(case, case.batch(*names, old_entropy=case["entropy"], **arrays))
    got = {name: case.column(batch, name) for name in ("advantages", "returns") if name in batch.columns}
    if params.get("std_threshold") is not None:
        kept = advantages.drop_uniform_groups(batch, min_std=params["std_threshold"])
        got["kept"] = np.isin(np.arange(case.rows), [prompt[1] for prompt in kept["prompt"]])
        got["advantages"] *= got["kept"][:, None]
    if case.name in ("clipb", "clipv"):
        clip = advantages.clip_b if case.name == "clipb" else advantages.clip_v
        got["mask"] = case.padded(clip(batch, **case.settings(mu="mu", max_fraction="max_frac")), 1)
    return got


def offpolicy_metrics(batch):
    gap = correction.diagnostics(batch)
    metrics = {name.removeprefix("sampler/old/"): value for name, value in gap.items()}
    for name in ("ppl", "log_ppl"):
        metrics |= {f"training_{name}": gap[f"sampler/old/{name}"], f"rollout_{name}": gap[f"sampler/{name}"]}
    return {"metrics": metrics | {"k3_kl": gap["sampler/old/k3"]}}


def weight_metrics(case, rule, own, ratios):
    low, by_row = rule.low or 1 / rule.high, case.row_means(ratios)
    judged = ratios[case.mask] if rule.level == "token" else by_row
    metrics = {name: own[f"weight_{name}"] for name in ("mean", "std", "max", "min")}
    metrics |= {f"seq_{name}": own[f"weight_row_{name}"] for name in ("mean", "std", "max", "min")}
    if rule.level != "token":
        metrics |= {"max": by_row.max(), "min": by_row.min()}
    metrics |= {
        "eff_sample_size": own["weight_ess"],
        "oob_ratio": own["bounded_fraction"],
        "batch_norm_factor": own.get("weight_divisor"),
        "seq_max_deviation": max(own["weight_row_max"] - 1, 1 - own["weight_row_min"]),
        "ratio_fraction_high": (judged > rule.high).mean(),
        "ratio_fraction_low": (judged < low).mean(),
        "seq_fraction_high": (by_row > rule.high).mean(),
        "seq_fraction_low": (by_row < low).mean(),
    }
    return {f"rollout_is_{name}": value for name, value in metrics.items()}


def rollout_correction(case):
    batch, rules = policy_batch(case, "rollout_log_probs"), verl_rules(case.params)
    if case.name == "offpolicy_metrics":
        return offpolicy_metrics(batch)
    got = {"metrics": {}}
    # verl keeps the weights and the rejection apart.
    if weights := [rule for rule in rules if isinstance(rule, Reweight)]:
        result = Result(losses.PPO(correction=weights), batch)
        own = {name.removeprefix("ppo/"): value for name, value in result.metrics.items()}
        ratios = case.padded(batch, result.statistics["ppo/behaviour_ratio"])
        got["weights"] = case.column(correction.apply(batch, *weights), "is_weights")
        got["metrics"] |= weight_metrics(case, weights[0], own, ratios)
        np.testing.assert_allclose(case.padded(batch, result.statistics["ppo/behaviour_weight"]), got["weights"])
    if tests := [rule for rule in rules if isinstance(rule, Reject)]:
        metrics = Result(losses.PPO(correction=tests), batch).metrics
        got["mask"] = case.padded(correction.apply(batch, *tests, mask_dropped=True), 1)
        got["metrics"]["rollout_rs_masked_fraction"] = 1 - metrics["ppo/behaviour_kept"]
        got["metrics"]["rollout_rs_seq_masked_fraction"] = metrics["ppo/rejected_rows"]
    return got


def normalization(case):
    mask = torch.tensor(case.mask) if case.params["use_mask"] else None
    settings = case.settings(dim="dim", unbiased="unbiased", eps="eps")
    return {"normalized": functional.masked_normalize(torch.tensor(case["advantages"]), mask, **settings).numpy()}


def logprobs(case):
    logits, labels = torch.tensor(case["logits"], requires_grad=True), torch.tensor(case["labels"])
    settings = case.settings(temperature="temperature", chunk_tokens="chunk_size")
    got = {}
    for name, scores in functional.scores_from_logits(logits, labels, entropy=True, **settings)._asdict().items():
        gradient = torch.autograd.grad(scores.sum(), logits, retain_graph=True)[0]
        got |= {name: scores.detach().numpy(), f"grad_{name}": gradient.numpy()}
    return got


def right_dpo(case):
    """One margin for each pair, not one for the batch."""
    beta, smoothing = case.params["beta"], case.params["label_smoothing"]
    leaf, mask = torch.tensor(case["log_probs"], requires_grad=True), torch.tensor(case.mask)
    rewards = beta * (leaf - torch.tensor(case["ref_log_probs"])).where(mask, 0).sum(1)
    margins = rewards[0::2] - rewards[1::2]
    loss = (-(1 - smoothing) * margins.sigmoid().log() - smoothing * (-margins).sigmoid().log()).mean()
    means = {"dpo/chosen_reward": rewards[0::2], "dpo/rejected_reward": rewards[1::2], "dpo/accuracy": margins > 0}
    metrics = {name: values.double().mean().item() for name, values in means.items()}
    return {"loss": loss.item(), "grad": torch.autograd.grad(loss, leaf)[0].numpy(), "metrics": metrics}


def right_sapo(case):
    """The gradient of the gate, which fades away from ratio 1, not the gate as a weight."""
    gains, ratios = case["advantages"] * case.mask, np.exp(case["log_probs"] - case["old_log_probs"])
    tau = np.where(gains > 0, case.params["tau_pos"], case.params["tau_neg"])
    sigmoid, count = 1 / (1 + np.exp(-tau * (ratios - 1))), case.mask.sum()
    return {
        "loss": -(gains * 4 / tau * sigmoid).sum() / count,
        "grad": -gains * ratios * 4 * sigmoid * (1 - sigmoid) / count,
        "metrics": {"avg_soft_gate": (4 / tau * sigmoid)[case.mask].mean(), "avg_ratio": ratios[case.mask].mean()},
    }


def right_recursion(case):
    """Masked text is stepped over. With no values and lambda 1, GAE is the discounted return."""
    gamma, lam = case.params["gamma"], case.params.get("lam", 1.0)
    rewards, values = case["token_rewards"], case["values"] * (case.name == "ppo")
    gains = np.zeros(case.mask.shape)
    for row in range(case.rows):
        gain = value = 0.0
        for t in np.flatnonzero(case.mask[row])[::-1]:
            gains[row, t] = gain = rewards[row, t] + gamma * value - values[row, t] + gamma * lam * gain
            value = values[row, t]
    whitened = (gains - gains[case.mask].mean()) / np.sqrt(gains[case.mask].var(ddof=1) + 1e-8)
    return {"advantages": whitened * case.mask, "returns": (gains + values) * case.mask}


def right_rank_penalty(case):
    """The penalty reaches the row's own reward too."""
    rewards, likelihoods = case["token_rewards"].sum(1), case.row_means(case["old_log_probs"])
    gains = np.zeros(case.rows)
    for group in (case["group"] == one for one in set(case["group"])):
        shrunk = rewards[group] * (
            1 - case.params["rank_penalty"] * likelihoods[group].argsort().argsort() / sum(group)
        )
        gains[group] = (shrunk - shrunk.mean()) / (shrunk.std(ddof=1) + case.params["epsilon"])
    return {"advantages": gains[:, None] * case.mask}


def right_jsd(case):
    """The gradient of the Jensen-Shannon divergence, for tokens that the student drew."""
    share = case.params["lambda_coef"]
    student, teacher = (case[name] / case.params["temperature"] for name in ("old_log_probs", "teacher_log_probs"))
    mixture = np.log(share * np.exp(teacher) + (1 - share) * np.exp(student))
    return {"advantages": -case.params["kl_coef"] * (1 - share) * (student - mixture) * case.mask}


WRONG_IN_THE_PEER = {
    "trinity/policy_loss/dpo/1": right_dpo,
    "trinity/policy_loss/dpo/2": right_dpo,
    "trinity/policy_loss/sapo/1": right_sapo,
    "trinity/advantage/ppo/1": right_recursion,
    "trinity/advantage/reinforceplusplus/1": right_recursion,
    "trinity/advantage/grpo/4": right_rank_penalty,
    "trinity/advantage/jsd/1": right_jsd,
}
KINDS = {
    run.__name__: run
    for run in (
        *(aggregate, policy_loss, total_loss, kl, kl_reward, kl_controller, entropy_loss, value_loss),
        *(advantage, rollout_correction, normalization, logprobs),
    )
}


def assert_close(got, want, rtol, atol):
    for name, value in want.items():
        if isinstance(value, dict):
            assert_close(got[name], value, rtol, atol)
        else:
            assert np.shape(got[name]) == np.shape(value), name
            np.testing.assert_allclose(np.array(got[name], float), value, rtol, atol, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    recorded, case = CASES[name], Case(CASES[name])
    want = WRONG_IN_THE_PEER[name](case) if name in WRONG_IN_THE_PEER else recorded["expected"]
    if case.params.get("use_mask"):  # the peer leaves -mean / std under the mask
        want = {"normalized": np.where(case.mask, want["normalized"], 0)}
    assert_close(KINDS[recorded["kind"]](case), want, *((1e-5, 1e-5) if recorded.get("float32") else (1e-6, 1e-7)))
