import io
import sys

import numpy as np
import pytest
from PIL import Image

from jaxonnx import ops
from tests.support import assert_close, assert_matches, run_onnxruntime

TEXTS = np.array(
    ["", "abc", "ABC", "aBc", "été", "a1_", "٣", "12", "a.c", "a\n", "a\nb", "[a]", "a{,2}", "x-y z"], object
)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+", r"\d+", r"\D*", r"[^\W\d]+", r"\pL+", r"\p{Lu}+", r"[\p{Nd}a]+", r"\PL+", r"[[:alpha:]]+"),
        *(r"[[:^alpha:]]+", r"a(?i)bc", r"(?i:A)bc|12", r"(?i)a(?-i:b)c", r"(?i)[a-c]+", r"\Qa.c\E", r"a$\n"),
        *(r"(?m)a$\n^b", r"(?s)a.", r"a.", r"(?P<name>a)b{1,2}?c\z", r"[][a]+", r"a{,2}", r"\x61\x{62}c"),
        *(r"x\b-\S\s\bz", r"[x\-y z]+", r"[^a]*"),
    ],
)
def test_regular_expressions_mean_what_they_do_in_re2(pattern):
    assert_matches(run_onnxruntime, "RegexFullMatch", [TEXTS], pattern=pattern)


@pytest.mark.parametrize("pattern", ["(a", "a(?=b)", "[[:nothing:]]", r"(a)\1"])
def test_patterns_outside_re2_are_refused(pattern):
    with pytest.raises(ValueError, match="RE2"):
        ops.regex_full_match(["a"], pattern=pattern)


def test_functions_take_lists_of_strings():
    assert ops.string_concat([["a"], ["b"]], "!").tolist() == [["a!"], ["b!"]]
    parts, counts = ops.string_split(["a b  c", ""], maxsplit=1)
    assert (parts.tolist(), counts.tolist()) == ([["a", "b  c"], ["", ""]], [2, 0])
    assert ops.string_normalizer(["The", "Été"], stopwords=["the"], case_change_action="LOWER").tolist() == [
        "été"
    ]
    with pytest.raises(ValueError, match="expected strings"):
        ops.string_concat([1], ["a"])


@pytest.mark.parametrize("attributes", [{}, {"delimiter": "a"}, {"delimiter": " ", "maxsplit": 1}])
def test_split_matches_onnxruntime(attributes):
    texts = np.array([["a b  ca ", " "], [" x", "aa"]], object)
    assert_matches(run_onnxruntime, "StringSplit", [texts], outputs=2, **attributes)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_match_onnxruntime(mode):
    tokens = np.random.default_rng(0).integers(0, 4, (3, 20))
    pool = {
        "pool_int64s": [1, 2, 0, 1, 3, 3, 2, 1, 0],
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [3, 1, 0, 4, 2],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    assert_matches(
        run_onnxruntime, "TfIdfVectorizer", [tokens], mode=mode, weights=[0.5, 2, 3, 4, 5], **pool, **lengths
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"(\w)+", "mincharnum": 2},
        {"separators": [" ", r"\.|-"]},
        {"separators": [""]},
        {"tokenexp": "q"},
        {"tokenexp": "a|ab|A(?i:b)??c?"},
        {"tokenexp": r"\w+?"},
        {"tokenexp": r"a?(ab)?|\Qa.\E{1,2}c$|(1|12){2,}"},
        {"tokenexp": r"a|\pL\pL", "mincharnum": 2},
        {"tokenexp": r"ab|bc?|.1|1_$", "mincharnum": 2},
        {"separators": ["a|ab", "B|Bc"]},
        {"separators": ["b*"]},
    ],
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer_matches_onnxruntime(attributes, mark):
    options = {"domain": "com.microsoft", "opset": 1, "mark": mark, "mincharnum": 1, "pad_value": "#"}
    assert_matches(run_onnxruntime, "Tokenizer", [TEXTS.reshape(2, -1)], **options | attributes)


def encoded(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_images_get_the_channels_asked_for():
    rgba = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert_close(ops.image_decoder(encoded(rgba), pixel_format="BGR"), rgba[..., 2::-1])
    assert ops.image_decoder(encoded(np.array([[0x1234]], np.uint16))).tolist() == [[[0x12] * 3]]
    assert ops.image_decoder(encoded(rgba)[:45]).shape == (0, 0, 3)


def test_decoding_without_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(NotImplementedError, match=r"jaxonnx\[image\]"):
        ops.image_decoder(np.zeros(3, np.uint8))
