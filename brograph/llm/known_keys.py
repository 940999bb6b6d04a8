"""The keys that a model's files may hold besides those that the loaders read. Any other is refused.

A list has patterns of keys that change no result: they concern training, storage, other runtimes or batches, or
repeat what the tensors' shapes say. A dict has keys that would change it, each with the one value that does not.
"""

# Left by the programs that train, convert and publish models.
_BOOKKEEPING = """
    _* *version *_token *_token_id *_token_ids *_name *_path *_url *_date unsloth* license author* description note*
    *comment* remark*
"""

CONFIG = (
    _BOOKKEEPING
    + """
    dtype torch_dtype use_bfloat16 bf16 fp16 use_cache vocab_size model_max_length max_sequence_length max_seq_len
    seq_length initializer_range init_* *dropout* *_pdrop gradient_checkpointing pretraining_tp tf_legacy_loss
    loss_type output_* return_dict torchscript chunk_size_feed_forward tokenizer_* id2label label2id num_labels
    problem_type finetuning_task task_specific_params prefix attn_implementation *flash_att* is_decoder
    tie_encoder_decoder is_llama_config transformers.js_config transformers_weights base_model_* max_window_layers
    use_sliding_window sliding_window dual_chunk_attention_config max_seq_length n_positions num_logits_to_keep
    keys_to_ignore_at_inference use_gradient_checkpointing use_liger* fuse_* use_fused_* layer_norm_eps tp_plan
    cache_implementation router_aux_loss_coef router_jitter_noise
    """
)
NEUTRAL_CONFIG = {
    "is_causal": True,
    "partial_rotary_factor": 1,
    "position_embedding_type": "rope",
    "rope_type": "default",
    **dict.fromkeys(["use_bidirectional_attention", "is_encoder_decoder", "add_cross_attention"], False),
    **dict.fromkeys(["rope_interleaved", "use_mrope", "bias"], False),
}
# transformers does not read `attn_factor`. The others belong to kinds of scaling other than the one that was named.
ROPE = """
    attn_factor finetuned factor original_max_position_embeddings low_freq_factor high_freq_factor beta_fast beta_slow
"""
NEUTRAL_ROPE = {"partial_rotary_factor": 1, "extrapolation_factor": 1}

# Whether to sample, and at what temperature, is for each call to say.
GENERATION = (
    _BOOKKEEPING
    + """
    do_sample temperature use_cache cache_* max_cache_len attn_implementation output_* return_dict_in_generate
    early_stopping length_penalty renormalize_logits remove_invalid_values low_memory *compile* prefill_chunk_size
    *assistant* target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size continuous_batching_config
    trust_remote_code chat_format max_window_size
    """
)
NEUTRAL_GENERATION = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"], 0),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "token_healing", "use_mtp"], 0),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], None),
    "encoder_repetition_penalty": 1,
}

# transformers saves here any argument that a tokenizer was ever given, and acts only on the few that are read or that
# follow. As there, `tokenizer.json` says whether a start or an end token is added, and BPE's spaces are never cleaned.
TOKENIZER = "*"
NEUTRAL_TOKENIZER = {"split_special_tokens": False, "auto_map": None}

# Which layers an adapter changes, and its ranks, are seen from its tensors. The family knows how its matrices lie.
ADAPTER = (
    _BOOKKEEPING
    + """
    base_model_name_or_path revision auto_mapping inference_mode lora_dropout r rank_pattern target_modules
    exclude_modules modules_to_save layers_to_transform layers_pattern bias megatron_core qalora_group_size eva_config
    runtime_config fan_in_fan_out
    """
)
NEUTRAL_ADAPTER = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    **dict.fromkeys(["use_dora", "use_qalora", "use_bdlora", "lora_bias"], False),
    "ensure_weight_tying": False,
}

# Under the name of a GGUF file's architecture. llama.cpp does not read `yarn_attn_factor` for these architectures, and
# its converter fills it from either of two settings that mean different things.
GGUF_NETWORK = "vocab_size vocab_size_unpadded tensor_data_layout rope.scaling.finetuned rope.scaling.yarn_attn_factor"
NEUTRAL_GGUF_NETWORK = {
    "attention.causal": True,
    "rope.scaling.yarn_ext_factor": 1,
    **dict.fromkeys(["expert_count", "expert_used_count", "pooling_type", "nextn_predict_layers"], 0),
    **dict.fromkeys(["attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"], 0),
    **dict.fromkeys(["rope.scaling.yarn_log_multiplier", "expert_shared_feed_forward_length"], 0),
}
# Under `general.sampling.`.
GGUF_SAMPLING = "temp xtc_threshold mirostat_tau mirostat_eta"
NEUTRAL_GGUF_SAMPLING = {"xtc_probability": 0, "mirostat": 0}
# Under `tokenizer.`. Each kind of tokenizer leaves some of these unread, in llama.cpp too.
GGUF_TOKENIZER = """
    ggml.*_token_id ggml.*_token_ids ggml.pre ggml.scores ggml.merges ggml.add_space_prefix ggml.add_sep_token
    ggml.token_type_count ggml.clean_spaces ggml.remove_extra_whitespaces ggml.precompiled_charsmap
    ggml.add_padding_token ggml.add_unknown_token ggml.suppress_tokens ggml.normalizer.nfc huggingface.json
    chat_templates
"""
NEUTRAL_GGUF_TOKENIZER = {"ggml.normalizer.lowercase": False, "ggml.normalizer.strip_accents": False}
