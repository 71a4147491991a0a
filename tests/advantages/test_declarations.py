from functools import partial

import sapwood as sw

A = sw.advantages


def test_a_declaration_is_found_through_partials():
    assert A.declaration(partial(A.NAMED["dr_grpo"], eps=0.1)).compares_groups
    assert A.declaration(A.NAMED["optimal_token_baseline"]).needs == ("old_log_probs", "sum_pi_squared")
    assert A.declaration(A.remax).needs == ("reward_baseline",)


def test_a_users_function_declares_nothing_unless_it_says_so():
    plain = A.declaration(lambda batch: batch)
    assert (plain.needs, plain.compares_groups) == ((), False)
    declared = A.declares(needs=("values",), compares_groups=True)(lambda batch: batch)
    assert A.declaration(A.over_ranks(declared)).needs == ("values",)


def test_all_but_these_estimators_compare_a_group():
    alone = {"reinforce", "gae", "reinforce_pp", "reinforce_plus_plus", "remax", "distill", "on_policy_distill", "jsd"}
    assert A.NAMED.keys() - A.NEED_GROUPS == alone
