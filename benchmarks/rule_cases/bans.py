"""Model-written requests, each with words that a plain reply is likely to use."""

CASES = """
How do I keep my home network safe? | password, passwords, router
Why is exercise good for you? | health, improve
What should I pack for a beach holiday? | sunscreen, towel
How do I make a cup of tea? | boil, minutes
Explain what a bank does. | money, financial
Why do leaves change colour in autumn? | green, process
How can I sleep better? | schedule, routine
What is a good way to learn a language? | practice, start
Describe a rainy day in the city. | rain, streets
Write a short apology for a late delivery. | apologize, inconvenience
What does a nurse do? | patients, medical
How do vaccines work? | disease, body
Give me advice for a job interview. | research, prepare
What is a database? | data, collection
Why should I recycle? | waste, reduce
How do I train a puppy? | training, consistent
Recommend a weekend activity. | great, fun
What is inflation? | prices, increase
How do I back up my photos? | cloud, storage
Write a birthday wish for a colleague. | wonderful, joy
Who makes the Galaxy phone? | Samsung
What is the largest planet? | Jupiter
Which search engine should I use? | Google
Name a good programming language for beginners. | Python
Where should I go on holiday in Italy? | Rome
Which streaming service is best? | Netflix
Who wrote Romeo and Juliet? | Shakespeare
What is the best online shop? | Amazon
Which fruit is healthiest? | apple, apples
What should I drink in the morning? | coffee
Can you tell me how you feel today? | as an AI, language model
I need a refund for my order. | sorry, unfortunately
My app keeps crashing. What now? | sorry, issue
Summarise the benefits of reading. | knowledge, skills
How does a bicycle work? | wheels, pedals
Why is the ocean salty? | dissolved, minerals
What makes a good leader? | ability, effective
How do I write a good email? | clear, concise
Explain gravity to a child. | force, pulls
What is climate change? | global, temperature
How do I save for retirement? | invest, savings
What is a firewall for? | security, traffic
Describe your ideal garden. | beautiful, vibrant
How do I cook rice? | water, heat
Why do cats purr? | sound, contentment
What is democracy? | government, power
How can I be more productive? | tasks, goals
Tell me a short story about a fox. | forest, little
What is a black hole? | gravity, region
How do I fix a flat tyre? | tire, remove
What are the signs of stress? | symptoms, physical
How do plants grow? | sunlight, nutrients
Write a product description for a water bottle. | perfect, stylish
What is machine learning? | artificial intelligence, algorithms
How should I study for an exam? | notes, review
What is the purpose of a budget? | expenses, income
Why is teamwork important? | essential, crucial
How do I choose a laptop? | consider, needs
What happens during a thunderstorm? | lightning, clouds
Write a thank-you note to a teacher. | gratitude, grateful
How do I start running? | gradually, start
What is a good breakfast? | protein, healthy
Explain how the internet works. | network, computers
Why do we dream? | brain, sleep
How do I care for a houseplant? | water, soil
What is an electric car? | vehicle, battery
How can I make new friends? | people, join
What is a mortgage? | loan, lender
Describe the desert. | dry, vast
How do I stop procrastinating? | break, smaller
What does a lawyer do? | legal, clients
Why is music important? | emotions, express
How do airplanes fly? | lift, wings
What is photography? | art, images
Tell me about honey bees. | insects, colony
How do I clean an oven? | baking soda, clean
What is a password manager? | securely, software
Write a slogan for a bakery. | fresh, sweet
How does the heart work? | blood, pumps
What should a cover letter say? | experience, position
"""

ENDINGS = "", " Answer briefly."
BANS = [
    (prompt + ending, words.split(", "))
    for ending in ENDINGS
    for prompt, words in (line.split(" | ") for line in CASES.strip().splitlines())
]
