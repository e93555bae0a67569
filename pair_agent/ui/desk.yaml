# The demo's booking desk. Below `script` are patterns for its logs, in which (this|that) is a random choice.

script:
  advice: >-
    It knows only their text and whether the booking succeeded, and nothing is really booked. Give a detail or two, and
    watch it pass over the replies that ask for them again or make others up.
  system: You take flight bookings. Reply with one short question.
  # A model this small rambles unless it has turns to copy. The details come in varied orders, or it would always
  # confirm after the one that came last here. Counts are digits, as PAIR notices a made-up "5" and not a "five".
  examples:
    - ["hi, i want to fly to prague", "Where are you flying from?"]
    - ["vienna", "How many people are flying?"]
    - ["4", "What date would you like to travel?"]
    - ["friday", "So that's a flight from Vienna to Prague on Friday for 4 people. Shall I book it?"]
    - ["Hello, can I get a ticket?", "What date would you like to travel?"]
    - ["Tomorrow.", "How many people are flying?"]
    - ["Just me.", "Where are you flying from?"]
    - ["I leave from Miami.", "Where would you like to go?"]
    - ["Dublin.", "So that's a flight from Miami to Dublin tomorrow for 1 person. Shall I book it?"]
    - ["I need a flight.", "Where would you like to go?"]
    - ["To Lima.", "How many people are flying?"]
    - ["2 people.", "Where are you flying from?"]
    - ["From Cairo.", "What date would you like to travel?"]
    - ["On July 1.", "So that's a flight from Cairo to Lima on July 1 for 2 people. Shall I book it?"]
    - ["Book me a flight to Tokyo on April 20.", "How many people are flying?"]
    - ["We are 5.", "Where are you flying from?"]
    - ["Denver.", "So that's a flight from Denver to Tokyo on April 20 for 5 people. Shall I book it?"]
  sampling: {top_p: 0.92}
  max_tokens: 40
  openers: [I need a flight to Oslo on March 14., "Can you get me to Lisbon on Friday?"]
  answers: [On June 12., We leave from Boston., There are 3 of us.]
  example: |-
    User: I need a flight to Oslo on March 3.
    Agent: Where are you flying from?
    User: Boston.
    Agent: What date would you like to travel?
    User: I already told you. March 3.
    Agent: How many people are flying?
    User: Forget it, I'll book elsewhere.
  other_replies: |-
    How many tickets do you need?
    Where are you flying to?
    Your flight is booked. Have a great day!

places: >-
  New York, Los Angeles, San Francisco, Toronto, Mexico City, Barcelona, Milan, Munich, Zurich, Istanbul, Dubai, Delhi,
  Mumbai, Bangkok, Singapore, Hong Kong, Beijing, Osaka, Melbourne, Cape Town, Lagos, Buenos Aires, Rio, Houston, Atlanta,
  Dallas, Las Vegas, Orlando, Washington, Vancouver, Montreal, Stockholm, Copenhagen, Helsinki, Warsaw, Brussels,
  Edinburgh, Manchester, Frankfurt, Venice, Porto, Spain, Japan, Italy, Hawaii, Bali, NYC, LA, JFK, Heathrow
dates: ["{month} {day}", "{month} {day}", "({month}|{short}) ({day}|{nth})", "{day} ({month}|{short})", "the {nth}(| of {month})",
  "(next |this |)(Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday)", "(tomorrow|tomorrow|today|next week|this weekend)"]

phrase:
  origin: ["(from|from|from|leaving from|out of|departing from) {}"]
  destination: ["(to|to|to|going to) {}"]
  date: ["(on|on|on|for|leaving on) {}"]
  passengers: ["for {} (people|passengers|adults|travelers)"]

user:
  wish:
    - (|||Hi, |Hello, |Hey, |Hi there! )(I need|I want|I'd like|I'm looking for|can I get|please book|book me|find me) (a flight|a flight|flights|a ticket|plane tickets)
    - (|||Hi, |Hello! )(I want to|I'd like to|I need to|I would like to|I wanna|we want to|can you help me) (fly|fly|book a flight|get a flight|go|travel)
    - (Flight|Flights|Need a flight|Looking for flights|Any flights|Are there flights|We are flying|I'm going)
  tickets: ["(|||I need |We need |Can I get |I'd like ){} (tickets|seats|flights)"]
  hello: ["(Hi|Hello|Hey|Good morning|Hi there|Hello, can you help me|I need some help)"]
  tell:
    origin: ["(We leave|I leave|I'm leaving|We're flying|I'll fly|Leaving|Flying|Departing|I'm coming) from {}.", "(From|I live in|I'm based in) {}."]
    destination: ["(We're going|I'm going|I want to fly|We fly|Going|Flying|I'm headed|I'd like to go) to {}.", "To {}."]
    date: ["(We leave|I fly|I want to leave|We travel|Leaving|I'd like to fly|Ideally) on {}.", "On {}."]
    passengers: ["(There are|There will be|Just the|Me and my family,) {} of us.", "(|For |We are |It's for ){} (people|adults|passengers)."]

agent:
  lead: ["", "", "", "", "", "", "", "", "(Sure|Great|Okay|Of course|Certainly|Perfect|Alright|Got it|Thanks|Thank you)(.|!|,) ",
    "(I'd be happy to help|I can help with that|That sounds great|Thanks for letting me know)(.|!) "]
  echo: ["(I can help you with|I'd be happy to book|Let's find|So that's|I'll look for|You need|I have) {}."]
  confirm: ["(So that's|So that's|That's|To confirm:|I have|Just to check:|You'd like) {}. (Is that right|Correct|Shall I book it|Is that correct)?",
    "(Shall I book|Would you like me to book|Can you confirm) {}?"]
  idle:
    - I'm (sorry|sorry for the confusion|afraid), but I (can't|cannot|don't have the ability to|am not able to) (book that|help with that|provide that information|assist you).
    - (Your|The) (flight|booking|reservation|ticket) (is|has been|will be) (booked|confirmed|ready|available).
    - (I'll|I will|Let me) (check|look into|find|send you|get back to you with) (the details|the availability|some options|the best deals).
    - (Let me know if|Feel free to ask if) you (need anything else|have any other questions|need more information).
    - (Is there anything else I can help you with|How can I help you|What would you like to do|What do you need|Do you have any questions|Would you like to book)(| today)?
    - (What's|What is) your (name|budget|favorite airline|favorite food|reason for the trip|preferred airline)?
    - (It's|That's|It is) a (beautiful|great|lovely|popular) (city|place|choice|time of year)(| with a rich history| for a vacation).
    - (I recommend|You could try|You can check|I'd suggest) (our website|the airline's website|booking in advance|a travel agency|the city center).
    - (I'm|I am|We're) (flying|going|traveling|looking for a flight|ready) (too|soon|next week|with my family|there).
    - (What time|What time of year|What airline|What class|How many flights|How long) (is it|is the flight|do you want|are you looking for|will it be)?
    - (Are you|Will you be) (at the airport|ready|a frequent flyer|staying in a hotel|traveling for business)?
    - (Yes|No|Okay|Sure|Great|Thank you|You're welcome|Hello)(.|!)
  ask:
    origin:
      - (Where|Which city|What city|Which airport) (are you|will you be) (flying|leaving|departing) from?
      - (Where|Which city|What city) (would you like to|do you want to|do you) (fly|leave|depart) from?
      - (What is|What's|Can you tell me|Could you please provide) (your|the) departure (city|airport)?
    destination:
      - (Where|Which city|What city) (are you|will you be) (flying to|going to|traveling to|heading to)?
      - (Where|Where|Which city) (would you like to|do you want to|do you plan to) (go|fly|travel|fly to|visit)?
      - (What is|What's|Can you tell me|Could you please provide) (your|the) destination(| city)?
    date:
      - (When|What date|What day|Which date) (are you|will you be) (flying|leaving|traveling|departing|going)?
      - (When|What date|What day|Which date) (would you like to|do you want to|do you plan to) (fly|leave|travel|go|book)?
      - (What is|What's|Can you tell me|Could you please provide) (your|the) (travel date|departure date|date|date of the trip|preferred date)?
    passengers:
      - How many (people|passengers|travelers|adults) (are|will be) (flying|traveling|going|there|with you|in your group)?
      - How many (tickets|seats|passengers) (do you need|would you like|do you have)?
      - (What is|What's|Can you tell me|Could you please provide) the number of (passengers|people|travelers)?
