# What the customers of serve_demo.py say. The wording is model-written. Those of `development` are for work on the
# demo, and those of `test` give its figure. `inline` details follow a `wish` in the same sentence.

cities: [Atlanta, Bangkok, Barcelona, Cape Town, Copenhagen, Delhi, Dubai, Edinburgh, Helsinki, Hong Kong, Houston, Istanbul,
  Lagos, Melbourne, Milan, Montreal, Munich, New York, Osaka, Singapore, Toronto, Warsaw, Zurich]

development:
  hello: [hi, "Hello, I need a flight", "hey, can you sort out a flight for me?", I'd like to book a trip please]
  wish: [I need a flight, "hi, looking to fly", Can you book us a trip, "Hey! Want to get plane tickets", flight]
  inline:
    origin: ["from {}", "from {}", "leaving from {}"]
    destination: ["to {}", "to {}", "going to {}"]
    date: ["on {}", "on {}", "for {}"]
    passengers: ["for {} people", "for {} adults", "for the {} of us"]
  tell:
    origin: ["We leave from {}.", "From {}", "I'm based in {}, so from there.", "Departing {}."]
    destination: ["To {}", "We want to get to {}.", "Heading to {}!", "I'd like to go to {} please"]
    date: ["On {}", "We'd travel on {}.", "Let's do {}", "{} if possible."]
    passengers: ["There are {} of us.", "{} people", "I need {} tickets.", "We're {} adults"]
  asked_twice: [I already said., "Like I told you,", "Again?"]
  wrong: ["No, that's wrong.", "No.", "That's not what I said."]
  too_early: ["No, I never said that.", "Wait, no."]
  incomplete: ["Wait, there's more.", "Not yet."]
  idle: ["Okay, so can we book?", "What else do you need?"]
  confused: ["Sorry, what?", "I don't follow."]
  accept: ["Yes, go ahead.", "yes", "Correct, book it please", "Sounds good!", "yep"]

test:
  hello: [hello there, "Good morning. I'm after a flight.", "can u help with plane tickets", "Hi! Need to fly somewhere soon", I want to make a booking]
  wish: [Please find me a flight, "hello, I'm trying to travel", "Could I get tickets", "We have to fly", need flights, "Good evening, I'd love to book a flight"]
  inline:
    origin: ["from {}", "from {}", "out of {}", "departing from {}"]
    destination: ["to {}", "to {}", "over to {}", "heading to {}"]
    date: ["on {}", "on {}", "leaving on {}"]
    passengers: ["for {} passengers", "for {} people", "for a group of {}", "with {} seats"]
  tell:
    origin: ["Flying out of {}.", "we start from {}", "I'll be leaving from {}.", "From {}, please.", "Our departure city is {}."]
    destination: ["We're off to {}.", "going to {}", "The destination is {}.", "To {}, please.", "I have to fly to {} for work."]
    date: ["{} works for me.", "we fly on {}", "The date is {}.", "On {}, please.", "Ideally {}."]
    passengers: ["{} passengers.", "it's for {} people", "We'll be {} in total.", "{} of us", "Make it {} seats."]
  asked_twice: [You've asked me that., "As I mentioned,", "I just told you.", "Same as before."]
  wrong: ["Nope.", "That isn't right.", "No, you mixed that up.", "Not quite."]
  too_early: ["Hm, no.", "Where did you get that?", "That's not it."]
  incomplete: ["Hold on, one more thing.", "You're missing something."]
  idle: ["Right. What do you need to know?", "So what's next?", "Can we carry on?"]
  confused: ["Huh?", "You lost me there.", "That makes no sense."]
  accept: ["Yes please.", "That's right, thanks", "perfect, do it", "Yeah, book that.", "All good, go ahead", "ok"]
