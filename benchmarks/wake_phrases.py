"""False accepts and misses of `ExitDecoder` at its defaults, with a pretrained CTC model.

python benchmarks/wake_phrases.py [tuning]

The garbage model's costs were chosen on the "tuning" speakers. The default part is "evaluation".
"""

import sys
from collections import Counter

import spoken_phrases
from real_speech import ScoredUtterance
from spoken_phrases import AN4_COMMANDS, FRAME_SHIFT, MIN_PHRASE_LETTERS
from torch.nn.utils.rnn import pad_sequence

from lfmmi_plugin import ExitDecoder, GraphCompiler
from lfmmi_plugin.early_exit.decoder import Decision
from lfmmi_plugin.language.vocabulary import build_word_loop_lm

WAKE_PHRASES = ["HEY COMPUTER", "ALEXA", "HEY JARVIS", "OKAY GOOGLE", "HELLO ROBOT", "WAKE UP"]
SAMPLED_PHRASE_COUNT = 20
BATCH_SIZE = 64


def create_decoder(grammar: list[str], is_uniform: bool) -> ExitDecoder:
    """Create the default decoder, or with `is_uniform` the baseline: the loss's uniform loop."""
    lexicon = spoken_phrases.load_lexicon()
    if is_uniform:
        return ExitDecoder(
            GraphCompiler.from_grammar(grammar, lexicon=lexicon, out_of_grammar=0.01)
        )
    return ExitDecoder(GraphCompiler(lexicon, build_word_loop_lm(lexicon.tokens)), grammar=grammar)


def decode_utterances(decoder: ExitDecoder, utterances: list[ScoredUtterance]) -> list[Decision]:
    decisions = []
    for start in range(0, len(utterances), BATCH_SIZE):
        scores = [utterance.scores for utterance in utterances[start : start + BATCH_SIZE]]
        decisions += decoder.decide(pad_sequence(scores, batch_first=True), list(map(len, scores)))
    return decisions


def compute_hours(utterances: list[ScoredUtterance]) -> float:
    return sum(len(utterance.scores) for utterance in utterances) * FRAME_SHIFT / 3600


def report_false_accepts(
    name: str,
    grammars: list[list[str]],
    speech: list[ScoredUtterance],
    non_speech: list[ScoredUtterance],
    is_uniform: bool,
) -> None:
    """Print the false accepts. An utterance that begins with a whole phrase is not other speech."""
    hours, accepted, noise_accept_count = 0.0, [], 0
    for grammar in grammars:
        decoder, prefixes = create_decoder(grammar, is_uniform), tuple(f"{x} " for x in grammar)
        other_speech = [x for x in speech if not f"{x.text} ".startswith(prefixes)]
        pairs = zip(other_speech, decode_utterances(decoder, other_speech), strict=True)
        accepted += [
            (answer.text, utterance.text[:24]) for utterance, answer in pairs if answer.words
        ]
        noise_accept_count += sum(bool(x.words) for x in decode_utterances(decoder, non_speech))
        hours += compute_hours(other_speech)
    print(
        f"  {name}: {len(accepted)} false accepts in {hours:.2f} h, {len(accepted) / hours:.2f}/h; "
        f"{noise_accept_count} of {len(grammars) * len(non_speech)} clips without speech",
        "" if is_uniform else Counter(accepted).most_common(8),
    )


def report_misses(
    name: str, utterances: list[ScoredUtterance], grammars: list[list[str]], is_uniform: bool
) -> None:
    """Print how many `utterances` get another answer than their text, from the grammar with it."""
    miss_count = exit_count = 0
    for grammar in grammars:
        spoken = [utterance for utterance in utterances if utterance.text in grammar]
        answers = decode_utterances(create_decoder(grammar, is_uniform), spoken)
        pairs = list(zip(spoken, answers, strict=True))
        miss_count += sum(answer.text != utterance.text for utterance, answer in pairs)
        exit_count += sum(x.exited and x.text == utterance.text for utterance, x in pairs)
    print(
        f"  {name}: {miss_count} of {len(utterances)} missed, {miss_count / len(utterances):.1%}; "
        f"{exit_count / len(utterances):.0%} accepted by an early exit"
    )


def main() -> None:
    part = sys.argv[1] if len(sys.argv) > 1 else "evaluation"
    corpora, phrases = spoken_phrases.load_other_speech(part), spoken_phrases.load_phrases(part)
    speech = [utterance for utterances in corpora.values() for utterance in utterances]
    non_speech = spoken_phrases.load_non_speech() if part == "evaluation" else []
    phrases["Harper Valley"] = [
        utterance
        for utterance in corpora["Harper Valley"]
        if len(words := utterance.text.split()) <= 4 and len("".join(words)) >= MIN_PHRASE_LETTERS
    ]
    texts = {name: list(dict.fromkeys(x.text for x in clips)) for name, clips in phrases.items()}
    cut_texts = texts["LibriSpeech"] + texts["speechocean762"]
    sampled_texts = cut_texts[:: len(cut_texts) // SAMPLED_PHRASE_COUNT][:SAMPLED_PHRASE_COUNT]
    print(
        f"Other speech: {len(speech)} utterances, {compute_hours(speech):.2f} h.",
        {name: f"{60 * compute_hours(utterances):.0f} min" for name, utterances in corpora.items()},
    )
    for is_uniform in False, True:
        print("A uniform loop with the prior 0.01:" if is_uniform else "The defaults:")
        for name, grammars in {
            "Wake phrases, one at a time": [[text] for text in WAKE_PHRASES],
            "Cut phrases, one at a time": [[text] for text in sampled_texts],
            "AN4's commands": [AN4_COMMANDS],
        }.items():
            report_false_accepts(name, grammars, speech, non_speech, is_uniform)
        commands = spoken_phrases.load_commands(part)
        report_misses("AN4's commands", commands, [AN4_COMMANDS], is_uniform)
        for name, utterances in phrases.items():
            report_misses(name, utterances, [[text] for text in texts[name]], is_uniform)
        all_texts = texts["LibriSpeech"] + AN4_COMMANDS
        clips = phrases["LibriSpeech"] + commands
        report_misses("LibriSpeech and AN4, in one grammar", clips, [all_texts], is_uniform)


if __name__ == "__main__":
    main()
