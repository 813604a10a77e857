"""What the cache uses of SGLang 0.5, beside `common_contract.py`."""

from unified_cache.engine.contract import Uses, revised
from unified_cache.releases import common_contract

_OWN: Uses = {
    "layers.logits_processor:LogitsProcessorOutput": """
        input_token_logprobs finalize_input_logprobs()
    """,
    "managers.schedule_batch:Req": """
        host_hit_length
        extend_end finished_len finished_reason full_untruncated_fill_ids kv last_node lock
        mamba_branching_seqlen origin_input_ids output_ids prefix_len priority rid seqlen session
        session_generation session_id swa_branching_seqlen cache_salt extra_key
        disagg_decode_prefix_len start_send_idx sampling_params cache_request_handle
        cached_tokens_host cached_tokens_storage kv_hints inflight_middle_chunks is_retracted
        finished()
    """,
    "managers.schedule_batch:ScheduleBatch": "return_logprob retract_decode()",
    "managers.schedule_batch:ReqKvInfo": """
        cache_protected_len holds_mamba kv_committed_len mamba_cow_src_index mamba_last_track_idx
        mamba_last_track_seqlen mamba_needs_clear mamba_next_track_idx mamba_ping_pong_track_buffer
        mamba_pool_idx mamba_prev_track_seqlen max_evicted_seqlen req_pool_idx cache_inserted_len
        swa_evict_floor
        get_evicted_seqlen(component_type)
        set_evicted_seqlen(component_type, length)
        swa_dead_lo(page_size)
    """,
    "managers.schedule_policy": "AddReqResult CLIP_MAX_NEW_TOKENS PrefillAdder",
    "managers.schedule_policy:PrefillAdder": """
        can_run_list new_chunked_req preempt_list rem_chunk_tokens running_batch tree_cache
        budget_state() chunked_req_limit
        _mamba_slot_cost _request_slot_reserve_for_req(req)
    """,
    "managers.schedule_policy:SchedulePolicy": """
        policy tree_cache waiting_queue_prefix_matched(waiting_queue)
    """,
    "managers.scheduler:Scheduler": "result_queue",
    "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor": """
        is_generation logprob_result_processor process_batch_result_prefill(batch, result)
    """,
    "managers.scheduler_components.logprob_result_processor:SchedulerLogprobResultProcessor": """
        calculate_num_input_logprobs(req, extend_input_len, extend_logprob_start_len)
    """,
    "managers.utils:GenerationBatchResult": """
        copy_done extend_input_len_per_req extend_logprob_start_len_per_req logits_output
    """,
    "mem_cache.allocator.unified_mamba:UnifiedMambaTokenToKVPoolAllocator": """
        create_prefill_budget(tree_cache)
        flush_deferred_full_frees()
        mamba_slot_full_token_cost()
        unified_buffer
    """,
    "mem_cache.allocator.unified_hybrid_swa:UnifiedMambaSWATokenToKVPoolAllocator": """
        ensure_capacity(full_tokens, swa_tokens)
    """,
    "mem_cache.prefill_budget:SWAPrefillBudget": """
        swa_tokens(extend_input_len, max_new_tokens, chunk_limit=)
    """,
    "mem_cache.prefill_budget:PrefillBudget": """
        check_prefill(extend_input_len=, total_tokens=, max_new_tokens=, input_tokens=,
            swa_host_hit_length=, chunk_limit=)
    """,
    "mem_cache.allocator.swa:SWATokenToKVPoolAllocator": """
        full_attn_allocator swa_attn_allocator
        available_size()
        clear_full_to_swa_mapping(full_indices)
        free_segment(free_index, start_pos=)
        free_swa_segment(free_index, start_pos=)
        full_available_size()
        mamba_full_cache_donor()
        set_full_to_swa_mapping(full_indices, swa_indices)
        translate_swa_indices_for_transfer(kv_indices)
    """,
    "mem_cache.allocator.unified_hybrid_swa": "UnifiedSWAAllocatorBase",
    "mem_cache.base_prefix_cache": """
        EvictParams(num_tokens, swa_num_tokens, mamba_num)
        EvictResult(num_tokens_evicted, swa_num_tokens_evicted, mamba_num_evicted)
    """,
    "mem_cache.cache_init_params:CacheInitParams": """
        chunked_prefill_size draft_swa_window swa_retain_window tree_components
    """,
    "mem_cache.common": """
        coalesce_ranges(ranges)
        free_kv_row_segments(allocator, segments, swa_evicted_seqlen=, swa_dead_lo=)
        free_swa_out_of_window_slots(req, pre_len, sliding_window_size=, page_size=,
            req_to_token_pool=, token_to_kv_pool_allocator=, retain_floor=, free_segment=,
            eviction_interval=)
    """,
    "mem_cache.memory_pool:HybridReqToTokenPool": """
        mamba_allocator mamba_initial_tracking_slots mamba_pool
        donate_mamba_ping_pong_slot(req, new_slot)
        free_mamba_cache(req, mamba_ping_pong_track_buffer_to_keep=)
        translate_mamba_indices(mamba_indices)
    """,
    "mem_cache.memory_pool:MambaPool": "copy_from(src_indices, dst_indices) replayssm_write_pos",
    "mem_cache.radix_cache": "RadixKey(token_ids, extra_key, is_bigram, limit, cache_salt)",
}
USES = revised(common_contract.USES, new=_OWN)
