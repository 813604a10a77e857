"""What the cache uses of SGLang 1.0, beside `common_contract.py`."""

from unified_cache.engine.contract import Uses, revised
from unified_cache.releases import common_contract

_OWN: Uses = {
    "distributed.parallel_state": "isend_outside_profiler",
    "environ:envs": "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT",
    "layers.cp.base": "is_cp_sharded_padded()",
    "managers.load_snapshot": "PrefetchLoadStats()",
    "managers.schedule_policies.planner:SchedulePlanner": """
        tree_cache waiting_queue_prefix_matched(waiting_queue)
    """,
    "managers.scheduler_components.prefill_admission": "AddReqResult",
    "managers.scheduler_components.prefill_admission:PrefillAdder": """
        can_run_list new_chunked_req preempt_list rem_chunk_tokens running_batch tree_cache
        budget_state() chunked_req_limit
    """,
    "managers.req:Req": """
        host_hit_length
        extend_end finished_len finished_reason full_untruncated_fill_ids kv last_node lock
        mamba_branching_seqlen origin_input_ids output_ids prefix_len priority rid seqlen session
        session_generation session_id swa_branching_seqlen bidir_prefix_len cache_request_handle
        cached_tokens_host cached_tokens_storage kv_hints
        finished()
    """,
    "managers.req:ReqKvInfo": """
        cache_protected_len holds_mamba kv_committed_len mamba_cow_src_index mamba_last_track_idx
        mamba_last_track_seqlen mamba_needs_clear mamba_next_track_idx mamba_ping_pong_track_buffer
        mamba_pool_idx mamba_prev_track_seqlen max_evicted_seqlen req_pool_idx mamba_ping_pong_empty
        window_evict_floor
        get_evicted_seqlen(sub_pool)
        set_evicted_seqlen(sub_pool, length)
        protect_prefix(length)
        record_insert(length)
        window_dead_lo(page_size)
    """,
    "managers.schedule_batch": "retract_decode",
    "managers.scheduler:Scheduler": "inflight_steps",
    "managers.scheduler_components.inflight_steps:InflightStep": "batch result",
    "managers.scheduler_components.inflight_steps:InflightSteps": "popleft()",
    "mem_cache.allocator.swa:SWATokenToKVPoolAllocator": """
        frees_act_at_once hands_out_virtual_ids
        get_kvcache()
        owner_available_size()
        window_pool_names()
    """,
    "mem_cache.base_prefix_cache": """
        EvictResult(num_tokens_evicted, mamba_num_evicted, window_num_tokens_evicted)
        evictable_by_sub_pool(tree_cache)
        window_sub_pool_of(allocator)
    """,
    "mem_cache.base_prefix_cache:BasePrefixCache": """
        evict_for_alloc(demand)
        window_available_size(sub_pool)
        window_lengths()
    """,
    "mem_cache.base_prefix_cache:EvictParams": "mamba_num num_tokens window_num_tokens",
    "mem_cache.base_prefix_cache:MatchPrefixParams": "defer_cow_slot",
    "mem_cache.cache_init_params:CacheInitParams": """
        pp_async_batch_depth request_mamba_only tree_slots
    """,
    "mem_cache.capacity": "owner_rows_ready(tree_cache, allocator, full_tokens, available)",
    "mem_cache.common": """
        free_kv_row_segments(allocator, segments, window_evicted_seqlen=, window_dead_lo=)
    """,
    "mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController": """
        forward_on_fence_stream load_fence_stream
    """,
    "mem_cache.kv.advance": "coalesce_ranges(ranges)",
    "mem_cache.kv.sizing": "size_plan(plan, inp, frozen=)",
    "mem_cache.kv.sizing:KVSizingInputs": "budget_bytes max_running_requests running_cap",
    "mem_cache.kv.sizing:SizedKVStorage": """
        fixed_bytes full_tokens max_running_requests request_rows window_tokens
    """,
    "mem_cache.kv.alloc.chain:ChainAllocator": """
        arena bands request_allocators window_allocators
        admits(demand, evictable=)
        fits_after_frees(demands)
        page_demands(demand)
        sub_pool_roles()
        units_fit(demands)
    """,
    "mem_cache.kv.alloc.demand": "KVDemand(full_tokens, window_tokens, state_slots, request_rows)",
    "mem_cache.kv.alloc.demand:KVDemand": "completed(window_pool_names)",
    "mem_cache.kv.plan": "TREE_STATE TREE_TOKEN TREE_WINDOW",
    "mem_cache.kv.storage:KVStorage": """
        bind_window(sub_pool, owner_ids, window_ids)
        copy_state(sub_pool, src, dst)
        donate_tracking_slot(sub_pool, req, new_slot)
        free_row(kv, ranges)
        free_state_slots(sub_pool, slots)
        free_token_rows(ids)
        free_units(sub_pool, ids)
        release_state(sub_pool, req, keep=)
        restart_replay(sub_pool, slots)
        settle_replay(sub_pool=, slot=)
        take_state_slots(sub_pool, count)
        tree_slots()
        tree_sub_pool(slot, family=)
        end_load_reservation(sub_pool)
        owner_ids_of_window_rows(sub_pool, window_rows)
    """,
    "mem_cache.kv_cache_builder": """
        swa_gates_tree_prefix_match(token_to_kv_pool_allocator, token_to_kv_pool)
    """,
    "mem_cache.radix_cache": """
        RadixKey(token_ids, extra_key, is_bigram, limit, cache_salt, request_cache_salt)
    """,
    "mem_cache.radix_cache:RadixKey": "request_cache_salt from_req(req, token_ids, limit=)",
    "mem_cache.registry": """
        keep_full_kv_only(params, tree_slots)
        _static_tree_shape(ctx, allocator)
    """,
    "mem_cache.static_kv_storage": """
        kv_storage_of(req_to_token_pool, token_to_kv_pool_allocator, shape=)
    """,
    "mem_cache.static_kv_storage:StaticKVStorage": """
        bind_window(sub_pool, owner_ids, window_ids)
        copy_state(sub_pool, src, dst)
        donate_tracking_slot(sub_pool, req, new_slot)
        free_state_slots(sub_pool, slots)
        free_token_rows(ids)
        free_units(sub_pool, ids)
        rehome_window(sub_pool, kept_ids, incoming_ids)
        release_state(sub_pool, req, keep=)
        restart_replay(sub_pool, slots)
        settle_replay(sub_pool=, slot=)
        take_state_slots(sub_pool, count)
        tree_slots()
        tree_sub_pool(slot, family=)
        window_ids(sub_pool, owner_ids)
    """,
    "mem_cache.unified_cache.component_type:ComponentType": "of(name)",
}
USES = revised(common_contract.USES, new=_OWN)
