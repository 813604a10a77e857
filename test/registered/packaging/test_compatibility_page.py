"""docs/compatibility.md claims nothing that no test stands behind."""

import ast
import sys
from functools import cache

import pytest
from sglang.test.ci.ci_register import register_cpu_ci

from support.commands import ROOT

register_cpu_ci(est_time=3, suite="unit")

PAGE = (ROOT / "docs" / "compatibility.md").read_text()
ON_A_SERVER, IN_PROCESS, REFUSED, ABSENT = "Yes", "Yes*", "No", "n/a"

# The first words of each row, in the page's order, and the tests that stand behind that row.
EVIDENCE = {
    "Full attention, sliding windows and mamba layers": [
        "test_unified_radix_cache_kl_hybrid_bitexact.py::test_replies_are_the_oracles",
        "test_lifecycle.py::test_random_conversations_with_interruptions_in_tight_pools",
    ],
    "The [model families]": [
        "test_families_server.py::test_with_a_host_tier_and_a_store",
        "test_families_server.py::test_on_shared_memory",
        "test_families_server.py::test_with_the_familys_own_draft",
    ],
    "Latent KV (MLA), a sparse index (DSA) and compressed KV": [
        "test_families_server.py::test_with_a_host_tier_and_a_store"
    ],
    "Models with only sliding windows": [
        "test_window_models.py::test_random_conversations_on_a_pure_swa_model"
    ],
    "Models with several window pools": [
        "test_shared_pools.py::test_random_conversations_with_several_window_pools"
    ],
    "Models that rebuild their window after a hit": [
        "test_window_models.py::test_random_conversations_with_a_window_that_is_rebuilt",
        "test_switches.py::test_a_repeated_prompt_hits_up_to_the_window_that_is_replayed",
    ],
    "Unlimited-OCR v2's document reuse": [
        "test_request_keys.py::test_unlimited_ocr_keeps_a_windows_tail_and_lends_it_to_the_next"
    ],
    "Pools sized by the cache": [
        "test_sized_pools_server.py::test_the_flag_alone_hits_more_than_stock_and_as_replayed",
        "test_sized_pools_server.py::test_typed_flags_and_the_variable_give_sglangs_sizes",
        "test_sized_pools_server.py::test_ranks_get_equal_pools",
        "test_sized_pools_server.py::test_speculation_on_sized_pools",
    ],
    "`--enable-unified-memory`": [
        "test_sharing_server.py::test_the_flag_alone_shares_and_is_exact_under_eviction",
        "test_shared_pools.py::test_it_need_not_wait_for_the_running_requests_to_end",
        "test_shared_memory_server.py::test_replies_are_exact_under_eviction",
        "test_shared_pools.py::test_random_conversations_in_tight_shared_pools",
        "test_shared_pools.py::test_a_long_prompt_gets_its_memory_back_from_cached_states",
        "test_shared_pools.py::test_a_last_chunk_that_is_cut_short_lets_no_other_prefill_be_chunked",
        "test_shared_pools.py::test_a_prefill_is_admitted_only_with_room_for_its_tracking_slots",
        "test_sized_pools_server.py::test_shared_memory_gets_a_smaller_table_and_a_crowd_is_told",
    ],
    "Every `--mamba-radix-cache-strategy`": [
        "test_unified_radix_cache_kl_hybrid_bitexact.py::test_replies_are_the_oracles",
        "test_mamba_strategies_server.py::test_replies_are_exact",
        "test_lifecycle.py::test_random_conversations_with_interruptions_in_tight_pools",
    ],
    "`--enable-linear-replayssm`, `--enable-linear-replayssm-spec`": [
        "test_replayssm.py::test_an_outputs_state_is_stored_only_if_the_ring_is_empty",
        "test_replayssm.py::test_the_speculative_ring_leaves_only_whole_states",
    ],
    "`--mamba-max-states-per-path`": [
        "test_stock_policies.py::test_a_cap_on_states_a_path_is_obeyed"
    ],
    "`--hybrid-cache-checkpoints-level`": [
        "test_stock_policies.py::test_a_checkpoint_level_is_obeyed_if_the_operator_gave_it"
    ],
    "`cache_salt` on HTTP routes": [
        "test_salts_server.py::test_routes_that_generate_on_several_tokenizer_workers",
        "test_salts_server.py::test_routes_that_embed",
    ],
    "`extra_key`, `--enable-lora`": [
        "test_lifecycle.py::test_extra_key_and_cache_salt_keep_prefixes_apart",
        "test_request_keys.py::test_each_lora_adapter_has_prefixes_of_its_own",
    ],
    "Images and other media": [
        "test_request_keys.py::test_an_image_is_reused_and_another_is_not_taken_for_it"
    ],
    "Prompts that end in bidirectional attention": [
        "test_request_keys.py::test_nothing_is_stored_past_tokens_that_attend_to_later_ones"
    ],
    "Every `--schedule-policy` that SGLang implements": [
        "test_schedules.py::test_random_conversations_under_each_schedule"
    ],
    "[Admission]": [
        "test_admission_server.py::test_agents_that_do_not_fit_get_twice_the_turns_for_their_prefill"
    ],
    "`--enable-priority-scheduling`": [
        "test_preemption_server.py::test_a_streaming_turn_is_preempted_and_goes_on"
    ],
    "`--enable-mixed-chunk`": ["test_mamba_strategies_server.py::test_replies_are_exact"],
    "The eviction policies `lfu`, `slru`, `priority`, `tlru`": [
        "test_stock_policies.py::test_full_attention_victims_are_those_of_stock"
    ],
    "The eviction policies `state_cost`, `joint_lru`": [
        "test_stock_policies.py::test_state_cost_victims_are_those_of_stock",
        "test_stock_policies.py::test_joint_lru_gives_up_an_old_window_before_newer_kv",
    ],
    "`--strip-thinking-cache`": ["test_switches.py::test_thinking_is_stripped"],
    "`SGLANG_OPT_RELEASE_PREFILL_SWA`, `SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK`": [
        "test_switches.py::test_random_conversations_with_locks_dropped_early",
        "test_switches.py::test_a_forced_miss_starts_from_an_empty_state",
    ],
    "`--disable-radix-cache`": ["test_bad_settings.py::test_disabling_the_radix_cache_still_works"],
    "EAGLE and MTP (`NEXTN`)": [
        "test_eagle_server.py::test_drafts_are_accepted_after_hits_and_under_eviction",
        "test_mtp_server.py::test_mtp_is_exact_under_eviction",
        "test_speculation.py::test_a_state_tracked_past_the_key_is_never_stored",
    ],
    "`--enable-streaming-session`": [
        "test_operations_server.py::test_streaming_sessions_keep_their_history_through_eviction",
        "test_mtp_server.py::test_a_streaming_session_keeps_no_state_from_past_its_turn",
        "test_eagle_server.py::test_a_streaming_session_drops_the_tokens_accepted_past_its_turn",
        "test_speculation.py::test_a_streaming_session_resumes_from_nothing_that_a_guess_wrote",
    ],
    "Streaming sessions with `share_history`": [
        "test_eagle_server.py::test_a_streaming_session_can_share_every_turn"
    ],
    "`--enable-session-radix-cache`": [
        "test_operations_server.py::test_a_radix_session_is_evicted_last_until_it_closes",
        "test_radix_sessions.py::test_a_session_is_evicted_last_from_the_host_too",
    ],
    "Explanations, hints and tenants": [
        "test_requests_page_server.py::test_the_clients_run_as_written",
        "test_hints_on_ranks_server.py::test_ranks_are_exact_while_lifetimes_end",
        "test_hints_on_ranks_server.py::test_a_prefill_server_retains_and_explains",
        "test_hints_on_ranks_server.py::test_several_tokenizer_workers",
    ],
    "`--enable-metrics`, `--kv-events-config`": [
        "test_operations_server.py::test_metrics_count_hits_evictions_and_contents",
        "test_operations_server.py::test_a_subscriber_rebuilds_the_caches_contents",
        "test_kv_events.py::test_blocks_are_named_as_stock_names_them",
    ],
    "`--enable-hierarchical-cache`": [
        "test_unified_radix_cache_kl_hybrid_bitexact.py::TestHiCache",
        "test_host_tier_server.py::test_the_default_policy_is_exact_under_write_back",
        "test_host_tier.py::test_random_conversations_with_slow_copies_and_interruptions",
    ],
    "A host tier on shared memory": [
        "test_stand_in_cuda_server.py::test_the_cache_mixes_no_devices_and_races_with_no_copy",
        "test_shared_pools.py::test_a_host_tier_behind_shared_pools",
        "test_shared_pools.py::test_copies_leave_room_for_crowds_of_long_and_short_prompts",
    ],
    "`SGLANG_USE_HND_KVCACHE` with host pools": ["test_refusals.py::test_hnd_pages_on_the_host"],
    "The storage back end `file`": [
        "test_storage_server.py::test_an_operators_day",
        "test_storage_server.py::test_two_ranks_restart_though_one_lacks_an_object",
        "test_storage_identity.py::test_a_fine_tune_of_one_expert_hits_nothing_and_a_copy_does",
        "test_storage_identity.py::test_a_restarted_training_run_reads_nothing_of_the_last",
        "test_storage_format.py::test_release_0_1s_objects_hit_once_the_operator_vouches_for_them",
        "test_storage_server.py::test_a_draft_models_kv_comes_back_from_storage_too",
        "test_storage.py::test_another_server_hits_all_that_the_first_would",
        "test_storage.py::test_what_reaches_the_host_reaches_the_store",
        "test_storage_faults.py::test_best_effort_waits_for_nothing_and_takes_what_has_come",
    ],
    "The storage back end `mooncake`": [
        "test_storage_mooncake_server.py::test_a_conversation_alternates_between_two_servers",
        "test_storage_mooncake_server.py::test_other_tags_byte_orders_and_a_cleared_or_dead_store_hit_nothing",
    ],
    "`--pp-size` with `--enable-unified-memory`": [
        "test_shared_memory_server.py::test_pipeline_stages_with_unlike_layers_agree_or_are_refused"
    ],
    "`--tp-size`, `--pp-size`": [
        "test_parallel_server.py::test_two_ranks_are_exact_under_eviction",
        "test_ranks.py::test_ranks_hold_the_same_slots_after_every_step",
    ],
    "DP attention (`--attn-dp-size`)": [
        "test_dp_attention_server.py::test_replicas_are_exact_under_eviction"
    ],
    "Behind [smg]": ["test_routers_server.py::test_behind_smg"],
    "Behind [NVIDIA Dynamo]": ["test_routers_server.py::test_behind_dynamo"],
    "`--disaggregation-mode`, `--disaggregation-decode-enable-radix-cache`": [
        "test_disaggregation_server.py::test_the_decode_server_reuses_what_it_has_received",
        "test_disaggregation_server.py::test_both_servers_load_a_prefix_from_their_hosts",
        "test_prefill_role.py::test_no_slot_is_freed_while_it_is_being_sent",
        "test_prefill_role.py::test_chunks_that_await_a_decode_server_are_not_published",
    ],
    "Retraction, also with `host_pool` backups": [
        "test_retraction_server.py::test_a_decode_server_resumes_from_the_right_state_and_caches_no_wrong_one",
        "test_retraction_server.py::test_so_does_one_that_has_no_cache_and_began_as_a_prefill_server",
        "test_retraction_server.py::test_so_do_pipeline_stages",
        "test_retraction_server.py::test_so_does_one_that_speculates",
        "test_retraction_server.py::test_a_retraction_shifts_no_input_logprobs",
        "test_disaggregation_server.py::test_both_servers_cache_and_retracted_requests_resume_from_the_host",
        "test_retraction_pools.py::test_latent_kv_and_index_keys_come_back_in_other_slots",
    ],
    "`--enable-pd-role-switch`": [
        "test_role_switch.py::test_a_hit_has_its_window_once_the_server_prefills"
    ],
    "`SGLANG_ENABLE_PP_PD_PREFILL_EARLY_SEND`": [
        "test_prefill_role.py::test_duplicates_that_a_pipeline_stage_is_sending_are_freed_afterwards"
    ],
    "`--use-ray`": ["test_refusals.py::test_ray_is_refused_before_any_worker_starts"],
    "`--enable-lmcache`, `--enable-flexkv`": ["test_refusals.py::test_storage_behind_the_host"],
    "Mamba layers on Transformers' code": [
        "test_check.py::test_what_sglang_does_with_an_architecture"
    ],
    "Mamba models on MLX, DeepSeek V4": [
        "test_refusals.py::test_recurrent_states_on_mlx",
        "test_refusals.py::test_the_c128_sidecar",
        "test_refusals.py::test_the_canary_sweep",
    ],
    "A sharded `--cp-kv-layout`": ["test_refusals.py::test_a_sharded_context_parallel_layout"],
    "`SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT`": ["test_refusals.py::test_host_only_checkpoints"],
    "`--hicache-host-memory-mode buffer_only`": ["test_refusals.py::test_storage_behind_the_host"],
    "A host tier or `host_pool` backups": [
        "test_refusals.py::test_a_host_tier_for_a_pure_swa_model",
        "test_refusals.py::test_a_retraction_backup_that_sglang_lacks",
    ],
    "`--hicache-mem-layout page_head` or `page_unified` on shared memory": [
        "test_check.py::test_what_the_manual_refuses"
    ],
    "Some storage back ends": ["test_refusals.py::test_a_store_that_cannot_hold_our_objects"],
    "A store with `--pp-size`": ["test_refusals.py::test_what_a_store_cannot_be_used_with"],
    "A store with `--kv-cache-dtype mxfp8`": [
        "test_check.py::test_a_store_takes_uneven_keys_and_values_but_not_scales_that_are_kept_apart"
    ],
    "`--enable-linear-replayssm-spec` on a decode server": [
        "test_retraction_hooks.py::test_a_state_that_lags_behind_its_ring_is_refused"
    ],
    "`host_pool` backups with ReplaySSM": [
        "test_retraction.py::test_a_state_that_cannot_be_saved_is_refused_at_start_up",
        "test_retraction_pools.py::test_an_indexer_with_keys_outside_the_slots_is_refused",
    ],
    "A role switch with `SGLANG_DECODE_STATE_FREE_RADIX`": [
        "test_role_switch.py::test_a_tree_without_states_cannot_change_its_role"
    ],
    "`--enable-int8-mamba-checkpoint`, `--enable-kv-cache-sharding`": [
        "test_refusals.py::test_what_sglang_keeps_from_every_plugin"
    ],
    "With overlap scheduling and `extra_buffer`": [
        "test_stock_is_wrong.py::test_overlap_overwrites_the_last_state"
    ],
    "`--enable-mixed-chunk` saves a state": [
        "test_stock_is_wrong.py::test_a_mixed_batch_tracks_a_state_off_the_page_grid"
    ],
    "A streaming session with EAGLE": [
        "test_stock_is_wrong.py::test_a_streaming_session_keeps_a_rejected_guess"
    ],
    "A streaming session with speculation": [
        "test_stock_is_wrong.py::test_a_streaming_session_keeps_a_state_from_past_its_turn"
    ],
    "A model with all three pools": [
        "test_stock_is_wrong.py::test_a_host_load_skips_a_leading_mamba_layer"
    ],
}
WITHOUT_EFFECT = "test_refusals.py::test_a_switch_inside_the_stock_tree_draws_a_warning"


def answers():
    """Each row's feature, with its answer for each release."""
    rows = (line[2:].split(" | ") for line in PAGE.splitlines() if line.startswith("| "))
    return {row[0]: row[1:3] for row in rows if len(row) > 2 and row[1] != "0.5.23"}


@cache
def defined_in(file_name):
    return {
        node.name
        for path in (ROOT / "test" / "registered").rglob(file_name)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }


def test_every_test_behind_the_page_exists():
    tests = [WITHOUT_EFFECT, *(test for tests in EVIDENCE.values() for test in tests)]
    named = [test.split("::") for test in tests]
    assert [(file, test) for file, test in named if test not in defined_in(file)] == []


def test_every_row_has_evidence_and_all_evidence_has_a_row():
    for feature, (start, tests) in zip(answers(), EVIDENCE.items(), strict=True):
        assert feature.startswith(start)
        assert tests, feature


def test_every_row_has_an_answer_for_each_release():
    for feature, both in answers().items():
        assert set(both) <= {ON_A_SERVER, IN_PROCESS, REFUSED, ABSENT}, feature


def test_a_plain_yes_rests_on_a_real_server():
    for (feature, both), tests in zip(answers().items(), EVIDENCE.values(), strict=True):
        if ON_A_SERVER in both:
            files = [test.partition("::")[0] for test in tests]
            assert any(file.endswith(("_server.py", "_bitexact.py")) for file in files), feature


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
