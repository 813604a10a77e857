"""What the cache uses of both 0.5 and 1.0. The targets in `engine/hooks.py` count too."""

from unified_cache.engine.contract import Uses

USES: Uses = {
    "arg_groups.fields.model": "Model",
    "arg_groups.model_override_base": "ep_joiner_of(cfg) model_config_of resolving_view",
    "arg_groups.overrides": "declare_resolution",
    "configs.hybrid_arch": "hybrid_gdn_config(model_config) mambaish_config(model_config)",
    "configs.mamba_utils": "mamba2_state_dtype(config)",
    "configs.model_config": """
        AttentionArch ModelConfig ModelImpl
        get_dsa_index_kpool get_dsa_index_kpool_compress is_deepseek_dsa
    """,
    "constants": "HEALTH_CHECK_RID_PREFIX",
    "disaggregation.kv_events:StorageMedium": "CPU GPU",
    "distributed.communication_tags:P2PTag": "HICACHE_PP_SYNC",
    "environ:envs": """
        SGLANG_HICACHE_SKIP_HOST_DUPLICATE_RECLAIM SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK
        SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND
        SGLANG_CACHE_DIR SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR SGLANG_RUST_SERVER
        SGLANG_USE_HND_KVCACHE
    """,
    "hardware_backend.mlx.runtime": "use_mlx()",
    "layers.attention.dsv4.unified_kv_gate": "is_unified_kv_triton()",
    "layers.attention.qsa.config": "parse_qsa_profile",
    "managers.cache_controller": """
        CacheOperation(host_indices, device_indices, node_id=, pool_transfers=)
    """,
    "managers.cache_controller:HiCacheAck": """
        finish_event node_ids num_bytes num_tokens_by_pool start_event timing_enabled
    """,
    "managers.kv_hints:KvHintAction": "action_type action_version payload",
    "managers.kv_hints:KvHintsEnvelope": "actions",
    "managers.scheduler:Scheduler": """
        is_hybrid_ssm last_batch process_batch_result(batch, result) update_running_batch(batch)
    """,
    "mem_cache.allocator": "BaseTokenToKVPoolAllocator",
    "mem_cache.allocator.swa": "PureSWATokenToKVPoolAllocator",
    "mem_cache.base_prefix_cache": """
        BasePrefixCache CacheRequestOutcome
        DecLockRefResult()
        InsertResult(prefix_len=, last_device_node=, mamba_exist=)
        MatchResult(device_prefix_len=, last_device_node=, last_host_node=, best_match_node=,
            full_kv_hit_length=, swa_branching_seqlen=, mamba_branching_seqlen=, host_hit_length=,
            mamba_host_hit_length=)
        TreeLock(node, receipt)
    """,
    "mem_cache.base_prefix_cache:BasePrefixCache": "init_metrics_collector()",
    "mem_cache.base_prefix_cache:InitLoadBackParams": "best_match_node req",
    "mem_cache.base_prefix_cache:InsertParams": "key value mamba_value prev_prefix_len priority",
    "mem_cache.base_prefix_cache:MatchPrefixParams": "key req cow_mamba",
    "mem_cache.base_prefix_cache:TreeLock": "swa_released",
    "mem_cache.cache_init_params:CacheInitParams": """
        attn_cp_cache_group attn_tp_cache_group decoder_swa_bounded_replay dynamo_kv_event_format
        enable_kv_cache_events enable_mamba_extra_buffer enable_metrics enable_session_radix_cache
        eviction_policy eviction_policy_config is_eagle kv_event_lora_names page_size pp_cache_group
        pp_rank pp_size req_to_token_pool sliding_window_size swa_gates_prefix_match
        token_to_kv_pool_allocator tp_cache_group chunked_prefill_size
    """,
    "mem_cache.common": "RetractionBackup(host_indices=, pool_transfers=)",
    "mem_cache.events": "KVCacheEventRecorder(enabled=, page_size=, dynamo_format=, lora_names=)",
    "mem_cache.events:KVCacheEventRecorder": """
        record_all_cleared()
        record_remove(node, medium)
        record_store(node, medium, session_id=)
    """,
    "mem_cache.hicache_storage": """
        HiCacheFile
        PoolTransfer(name=, host_indices=, device_indices=, hit_policy=, indices_from_pool=)
    """,
    "mem_cache.hicache_storage:HiCacheStorageConfig": """
        attn_cp_rank attn_cp_size is_mla_model tp_rank tp_size
    """,
    "mem_cache.hicache_storage:PoolName": "KV MAMBA SWA",
    "mem_cache.hicache_storage:SidecarPoolSpec": "hit_policy indices_from_pool pool_name",
    "mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController": """
        ack_load_queue ack_write_queue l2_transfer_engine layer_done_counter mem_pool_host
        transfer_layer_id_max write_fence_stream write_policy _l2_load_transfers _l2_transfers
        allocate_host_transfers(device_indices, extra_pools, reclaim=)
        load(host_indices=, node_id=, extra_pools=)
        parse_storage_backend_extra_config
        register_host_pool_entry(entry)
        reset()
        start_loading()
        start_writing()
        write(device_indices, node_id=, extra_pools=, flush=)
        _generate_storage_config(model_name, storage_backend_extra_config)
        _move_op_indices(op)
        _move_write_operation(op)
    """,
    "mem_cache.hybrid_cache.hybrid_pool_assembler": """
        attach_hybrid_pool_to_unified_cache(cache, params, server_args, load_cache_event=)
    """,
    "mem_cache.kv_cache_builder": "uses_ssm_state",
    "mem_cache.kv_cache_configurator:KVCacheConfigurator": """
        attn_dp_size is_hybrid_swa layer_info mambaish_config model_config page_size pp_size
        kv_cache_dtype post_capture_kv_active server_args sliding_window_size spec_algorithm
        spec_aux_config
        config_from_budget(budget_bytes)
        resolve_max_num_reqs(token_capacity)
        _calculate_mamba_ratio()
        _handle_max_mamba_cache(total_rest_memory)
    """,
    "mem_cache.l2_transfer:L2TransferEngine": """
        device_to_host_stream host_to_device_stream
        submit_device_to_host(transfers)
        submit_host_to_device(transfers, transfer_layer_id_max=)
    """,
    "mem_cache.memory_pool:HybridReqToTokenPool": """
        device req_to_token mamba_ping_pong_track_buffer_size
        get_mamba_ping_pong_other_idx(mamba_next_track_idx)
    """,
    "mem_cache.pool_host": "PoolEntry",
    "mem_cache.pool_host.mha": "AsymmetricMHATokenToKVPoolHost",
    "mem_cache.pool_host.unified:UnifiedPageEnvelopeHostPool": """
        _host_page_buffer_view _shared_backing pool_label
    """,
    "mem_cache.pool_host:HostPoolGroup": """
        destroy entry_map free get_entry layout_lease release_transfers
    """,
    "mem_cache.pool_host.base:HostKVCache": """
        get_dummy_flat_data_page()
        get_data_page(index, flat=)
        set_from_flat_data_page(index, data_page)
    """,
    "mem_cache.radix_cache:RadixKey": "cache_salt extra_key limit token_ids",
    "mem_cache.registry": "default_radix_cache_factory(ctx)",
    "mem_cache.registry:TreeCacheBuildContext": """
        disable_radix_cache enable_hierarchical_cache full_tokens_per_layer is_hybrid_ssm
        is_hybrid_swa model_config params server_args tp_worker
    """,
    "mem_cache.storage:StorageBackendFactory": "create_backend",
    "mem_cache.unified_cache.component_type:ComponentType": "FULL MAMBA SWA",
    "mem_cache.unified_radix_cache": "UnifiedRadixCache",
    "model_executor.pool_configurator": """
        DefaultPoolConfigurator DSV4PoolConfigurator
        compute_swa_request_cap(page_size=, window=, attn_dp_size=, max_running_requests=)
        create_memory_pool_configurator(kvc)
    """,
    "model_executor.pool_configurator:HybridSWAPoolConfigurator": """
        calculate_pool_sizes(available_bytes, page_size) _full_cell_bytes() _swa_cell_bytes()
    """,
    "model_loader.utils": "get_resolved_model_impl(model_config)",
    "observability.metrics_collector": "RadixCacheMetricsCollector",
    "observability.req_time_stats:SchedulerReqTimeStats": "wait_queue_entry_time",
    "platforms": "current_platform",
    "runtime_context": """
        get_context()
        get_device()
        get_disagg()
        get_exec()
        get_lora()
        get_memory()
        get_model()
        get_observability()
        get_parallel()
        get_schedule()
        get_server_args()
        get_serving()
        get_spec()
        mamba_checkpoint_grid(tree_page)
        mamba_track_grid(tree_page)
        max_prefill_buffer_tokens()
        publish_role()
    """,
    "server_args:ServerArgs": """
        disable_overlap_schedule disaggregation_decode_retraction_backup disaggregation_mode
        disaggregation_decode_enable_radix_cache enable_pd_role_switch
        enable_flexkv enable_hierarchical_cache enable_linear_replayssm enable_linear_replayssm_spec
        enable_lmcache enable_unified_memory hicache_host_memory_mode hicache_storage_backend
        kv_canary kv_canary_sweep_interval launch_command mamba_max_states_per_path max_total_tokens
        chunked_prefill_size enable_priority_scheduling mamba_full_memory_ratio max_mamba_cache_size
        max_running_requests mem_fraction_static radix_cache_backend swa_full_tokens_ratio
        radix_eviction_policy speculative_algorithm _radix_eviction_policy_explicitly_set
        speculative_draft_kv_cache_dtype speculative_draft_model_path
        speculative_draft_model_revision hicache_storage_backend_extra_config
        hicache_storage_prefetch_policy download_dir dtype json_model_override_args kv_cache_dtype
        load_format lora_paths model_impl model_path quantization quantization_param_path revision
        weight_version schedule_low_priority_values_first tokenizer_worker_num
        enable_memory_saver enable_weights_cpu_backup file_storage_path model_loader_extra_config
        hicache_storage_prefetch_retry_poll_interval nnodes trust_remote_code weight_cache_mode
        enable_dynamic_chunking use_ray disable_priority_preemption enable_page_major_kv_layout
        schedule_policy
        pp_size random_seed swa_prefix_tails check_server_args() resolve_once() resolved_dict()
    """,
    "session.streaming_session": "StreamingSession(cache)",
    "session.streaming_session:StreamingSession": """
        slots
        borrowed_slot(req)
        find_active_slot(req)
        release_session(session_id)
        take(req)
        try_cache_finished_req(req)
        try_checkpoint(req, up_to=)
        try_match_prefix(params)
        will_lend_record(req)
    """,
}
