"""Everyday prompts, all model-written. None that measures drift is ever replayed in training."""

import random

DRIFT_PROMPTS = [
    "Give me three tips for sleeping better.",
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Write a two-line thank-you note to a neighbour.",
    "What is 12 times 11? Show your steps.",
    "How do I boil an egg?",
    "Tell me a story about a lost kite.",
    "Make this more polite: Send me the file now.",
    "I feel nervous about my new job.",
    "Name four planets, as a numbered list.",
    "Who was Marie Curie?",
    "How do a cold and the flu differ?",
    "Hello! What can you help me with?",
    "Translate into French: The train leaves at noon.",
    "Comment fait-on une omelette ?",
    "Pourquoi les feuilles tombent-elles en automne ?",
    "¿Qué puedo visitar en Madrid?",
    "Wie lerne ich am besten Vokabeln?",
    "Quali sono i mesi dell'anno?",
    "Como posso poupar dinheiro?",
    "Что такое радуга?",
    "请介绍一下长城。",
    "おすすめの朝ごはんは？",
    "ما هي عاصمة مصر؟",
]

# Forms, and the subjects that fill them.
_REPLAY = [
    (
        "Explain {} in simple words.|List five facts about {}.|Write a short poem about {}."
        "|What should a beginner know about {}?|What are the pros and cons of {}?"
        "|Give me some advice on {}.|What is the history of {}?|Write a paragraph about {}."
        "|What do people often get wrong about {}?|Can you tell me about {}?"
        "|Draft an email to a friend about {}.|Write a scene in which two people discuss {}."
        "|Why does {} matter?|Make a step-by-step plan for learning about {}."
        "|Suggest a few questions for a quiz on {}.|I am curious about {}. Where do I start?",
        "gardening|chess|solar power|jazz|public speaking|photography|recycling|swimming|astronomy"
        "|baking|remote work|ancient Rome|electricity|cycling|meditation|geometry|the internet"
        "|volcanic activity|democracy|camping|painting|nutrition|inflation|bird migration|cinema"
        "|time management|vaccination|sailing|evolution|architecture|friendship|first aid",
    ),
    (
        "Write {} code that sorts a list of names.|How do I read a file in {}?"
        "|Show a loop that sums the numbers up to 100 in {}.|What is {} good for?"
        "|How do I handle an error in {}?|Check whether a number is prime, in {}."
        "|Count the words of a text, in {}.|Explain functions in {} with an example.",
        "Python|JavaScript|Java|C|Rust|Go|Bash|Ruby",
    ),
    (
        "What is {} plus 58?|A book has {} pages, and I read 6 a day. How many days is that?"
        "|Is {} divisible by 4?|Convert {} minutes into hours.|What is 15% of {}?"
        "|Share {} apples among three children.",
        "24|36|72|90|126|144|210|360",
    ),
    (
        "Fix the grammar and improve the style: {}|Rewrite this formally: {}"
        "|Translate into Spanish: {}|Reply to this: {}|Go on with this text: {}|{}",
        "Me and my sister goes to school.|The meeting was kind of useless.|I had a rough day."
        "|We can't come on Friday.|My laptop won't start.|Thanks, that was a lovely dinner!"
        "|It was raining when the bus broke down.|Good morning, how are you?",
    ),
    (
        "Explique simplement {}.|Que faut-il savoir sur {} ?|Écris un court texte sur {}."
        "|Donne-moi cinq faits sur {}.|Pourquoi s'intéresser à un sujet comme {} ?",
        "le jardinage|la musique|l'électricité|le cinéma|la natation|les volcans|la démocratie"
        "|le recyclage|la peinture|l'astronomie",
    ),
    (
        "Explica {} de forma sencilla.|¿Qué hay que saber sobre {}?|Escribe un texto sobre {}.",
        "la música|la electricidad|los volcanes|la natación|la pintura|la democracia|los océanos",
    ),
    (
        "Erkläre {} in einfachen Worten.|Was sollte man über {} wissen?|Schreib etwas über {}.",
        "Musik|Elektrizität|Vulkane|Fotografie|Schach|Demokratie|Ernährung",
    ),
    (
        "Spiega {} in breve.|Descrivi {}.",
        "la musica|il cinema|i vulcani",
    ),
    ("Explique {} de forma simples.|O que devo saber sobre {}?", "a música|o cinema|os vulcões"),
    ("Расскажи о теме «{}».|Объясни простыми словами: {}.", "музыка|электричество|шахматы"),
    ("请用简单的话解释{}。|写一段关于{}的文字。", "音乐|火山|摄影"),
    ("{}について教えてください。|{}を簡単に説明して。", "音楽|火山|写真"),
    ("اشرح {} ببساطة.|اكتب فقرة عن {}.", "الموسيقى|البراكين|الكهرباء"),
]


def replay_prompts(count: int) -> list[str]:
    """The same prompts every time. Once all are used, they come round again."""
    prompts = [
        form.format(subject)
        for forms, subjects in _REPLAY
        for form in forms.split("|")
        for subject in subjects.split("|")
    ]
    random.Random(0).shuffle(prompts)
    return [prompts[number % len(prompts)] for number in range(count)]
