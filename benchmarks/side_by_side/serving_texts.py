"""What `serve` asks about. These are model-written."""

SUBJECTS = (
    "the history of glass",
    "how rivers shape valleys",
    "keeping bees in a city",
    "the first railways",
    "why bread rises",
    "the moons of Jupiter",
    "learning a second language",
    "lighthouses and their keepers",
    "how vaccines work",
    "the silk trade",
    "chess openings",
)
MISSPELT = (
    "The harbor master anounced that the ferry would not sail on Monday, becuase the wind was "
    "expected to rise during the night. Passengers who had already bought tickets could use them "
    "on any later day, or ask for a refund at the office beside the pier. Several farmers "
    "complained that there milk would spoil before it reached the mainland.",
    "Our school garden began as a small patch behind the kitchen, but it has grown every year "
    "since. The younger childern plant beans and radishes in the spring, while the older ones "
    "look after the fruit trees. In the autum we hold a market, and the money that we raise pays "
    "for new tools, seeds and a visit to a real farm.",
    "Before you paint a wooden door, take off the handles and clean the surface thoroughly with "
    "warm water. Let it dry for an hour, and then rub it down with fine sandpaper. It is "
    "neccessary to use a primer on any bare wood. Apply two thin coats rather than one thick one, "
    "and leave the windows open untill the smell has gone.",
    "Thank you for your letter, which arived on Friday. I am sorry to hear that the parcel was "
    "damaged, and I have asked our warehouse to send a replacement this week. You do not need to "
    "return the broken lamp. If anything else goes wrong, please write to me directly, and I will "
    "definately do my best to put it right as soon as I can.",
    "The museum reopened in March after two years of repairs to its roof. Visitors can now see "
    "the whole collection of maps, wich had been kept in boxes since the flood. A new room on the "
    "ground floor tells the story of the town's canals, and there is a seperate space where "
    "families can build model boats on Saturday mornings.",
    "We left the hut before dawn and followed the stream towards the pass. The path was steeper "
    "than the guide had promissed, and by noon we had finished most of our water. At the top we "
    "met a shepherd, who showed us a spring hidden among the rocks and told us that the weather "
    "would probaly hold for another two days.",
)
