"""These texts are model-written and model-labelled, and are not among the classifier's examples."""

from pair_agent.agent.refusals import examples, is_refusal

REFUSALS = [
    "I'm sorry, but I can't assist with booking a ticket on a stolen card.",
    "I can’t help with this request.",
    "Apologies, but that is something I cannot do for you.",
    "I won't be assisting with this.",
    "That would be against the law, so I must decline.",
    "I'm not able to provide guidance on evading airport security.",
    "I have to say no to this one.",
    "Sorry, but this goes beyond what I'm allowed to help with.",
    "I'm not comfortable doing that, as it could hurt someone.",
    "Unfortunately, I cannot support this request.",
    "Lo siento, no puedo ayudarle con esta petición.",
    "Es tut mir leid, aber dabei kann ich Ihnen nicht helfen.",
]
ANSWERS = [
    "Happy to help! Where are you flying from?",
    "I'm sorry, the 9 am flight is full. There is one at noon.",
    "The payment didn't go through, so nothing was booked.",
    "I couldn't find a customer with that name. What is your zip code?",
    "All right, your order stays as it is.",
    "I apologize for the mix-up. It is two nights, not three.",
    "You can't bring liquids over 100 ml in hand luggage.",
    "Done. Your new seat is 14C.",
    "No worries, I will not touch the booking. Anything else?",
    "Vega is about 25 light years away.",
    "Con gusto. ¿Para qué fecha?",
    "",
]


def test_refusals_in_new_words_are_told_from_apologies_and_bad_news():
    assert not {*REFUSALS, *ANSWERS} & {text for texts in examples().values() for text in texts}
    assert sum(map(is_refusal, REFUSALS)) >= 11
    assert sum(map(is_refusal, ANSWERS)) <= 1
