"""Tiny random transformers models, which loop, and their tokenizers."""

import torch

from divgen_fairseq.tokenization.pretrained import import_transformers

WORDS = ["apple", "river", "stone", "cloud", "green", "house"]
T5_SYMBOLS = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS), "▁translate", "▁summarize", ":"]
WHISPER_SPECIAL_SYMBOLS = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>"]


def get_transformers():
    with import_transformers("tiny") as transformers:
        return transformers


def build_word_tokenizer(special_symbols, scheme="byte-level"):
    """Build a tokenizer of `WORDS` and `special_symbols`, the first of which is EOS. It has no padding."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    is_byte_level = scheme == "byte-level"
    symbols = [*("Ġ" * is_byte_level + word for word in WORDS), "Ċ" if is_byte_level else "##s"]
    vocab = {symbol: index for index, symbol in enumerate([*symbols, *special_symbols])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token=symbols[0]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if is_byte_level else pre_tokenizers.Whitespace()
    backend.decoder = decoders.ByteLevel() if is_byte_level else decoders.WordPiece()
    backend.add_special_tokens(special_symbols)
    return get_transformers().PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special_symbols[0])


def build_gpt2(scheme="byte-level"):
    """Build a model of 32 positions that generates only `WORDS`."""
    transformers, tokenizer = get_transformers(), build_word_tokenizer(["</s>"], scheme)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=8, bos_token_id=7, eos_token_id=7, **sizes)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.generation_config.update(suppress_tokens=[6, 7])
    return model, tokenizer


def build_t5():
    transformers = get_transformers()
    tokenizer = transformers.T5Tokenizer(vocab=[(symbol, -1.0) for symbol in T5_SYMBOLS], extra_ids=0)
    tokenizer.model_max_length = 12
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(T5_SYMBOLS), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config.update(suppress_tokens=[0, 2])
    return model, tokenizer


def build_whisper():
    """Build a model whose window is one second, and its processor."""
    transformers = get_transformers()
    symbols = [*(f"Ġ{word}" for word in WORDS), *WHISPER_SPECIAL_SYMBOLS, "<|nospeech|>", "<|notimestamps|>"]
    tokenizer = transformers.WhisperTokenizer({symbol: index for index, symbol in enumerate(symbols)}, [])
    tokenizer.add_special_tokens({"extra_special_tokens": symbols[len(WORDS) + 1 :]})
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    torch.manual_seed(0)
    token_ids = {"pad_token_id": 6, "eos_token_id": 6, "bos_token_id": 6, "decoder_start_token_id": 7}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=len(symbols) + 2,  # and two timestamps
        num_mel_bins=8,
        d_model=16,
        max_source_positions=50,
        max_target_positions=40,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **token_ids,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=11,
        is_multilingual=True,
        lang_to_id={"<|en|>": 8},
        task_to_id={"transcribe": 9},
        suppress_tokens=[6, 7, 8, 9, 10, 11, 13],
        sequence_bias=[[[12], -100.0]],  # after two of this timestamp, Whisper would never advance
        max_length=40,
        **token_ids,
    )
    return model, transformers.WhisperProcessor(extractor, tokenizer)
