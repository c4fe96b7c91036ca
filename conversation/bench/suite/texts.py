"""What the benchmark's users write. It is prose that doesn't repeat itself, or drafts would guess it."""

import re

DIARY = """\
I moved to the coast in March, mostly because the rent was lower and I could work from anywhere. The flat \
is above a bakery, so the stairs smell of bread from five in the morning. For the first few weeks \
everything felt like a holiday. Then the weather turned, and I noticed that whole days went by without my \
speaking to anyone. My job is to check translations for a company that sells garden tools. It is quiet \
work and I used to be good at it. Lately I open the laptop, read one page, and find myself tidying a \
drawer instead. My manager has been patient, though she did ask on Tuesday whether something was wrong. I \
told her it was only a cold. My sister calls on Sundays and talks about her twins, who have just started \
school. She thinks I should join a choir or get a dog. Our father is seventy-eight and refuses to give up \
driving, which worries us both. We keep promising each other that one of us will raise it with him. In \
June I bought a second-hand bicycle and rode it twice. The path along the cliffs is beautiful, but the \
last hill made me feel about ninety years old. Sleep has become a problem too. I lie awake until two, \
scrolling through photographs of houses that I can't afford. Coffee gets me through the morning and then \
ruins the afternoon. Last month a neighbour knocked to borrow a ladder and stayed for an hour. He is a \
retired ferry pilot with opinions about nearly everything. Afterwards I felt better than I had since \
spring. There is an evening class in pottery at the library, and the form has been on my fridge for six \
weeks. Part of me is afraid of being the worst person in the room. Money is tight but not desperate, \
provided the car passes its inspection. I once wanted to write a novel about my grandmother, who crossed \
three borders with a sewing machine. The first chapter sits in a folder that I haven't opened for years. \
Friends from the city say they will visit when things calm down. I don't blame them, since I used to say \
exactly the same. Cooking for one seems pointless, so dinner is often toast. Yesterday I walked to the \
harbour before breakfast and watched the boats unload. Nothing special happened, yet I got more done by \
noon than in the whole week before. That made me wonder whether small changes matter more than grand \
plans. Winter is coming and the evenings will soon be dark by four. I would like to reach the new year \
with some kind of routine that I actually enjoy."""

SENTENCES = tuple(re.split(r"(?<=\.) ", DIARY))

QUESTIONS = (
    "What should I change first, and why? Please go into detail.",
    "Can you suggest a plan for next week, day by day?",
    "How do I get better at meeting new people?",
    "Why do you think I keep putting things off?",
)

REWRITES = (
    "Rewrite the text above, correcting any mistakes of spelling or grammar.",
    "Rewrite the text above so that it reads a little more clearly.",
    "Rewrite the text above with American spelling.",
)
