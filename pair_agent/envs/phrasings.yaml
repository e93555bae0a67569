# What the simulated user and agents can say. Every fourth entry of each list is kept for evaluation: it never
# appears in logs made for training. Add entries at the end of a list, so that the others stay on their side.

user:
  open:
    flights:
      - I need to book a flight.
      - Hello, I'd like a plane ticket.
      - Can you help me find a flight?
      - I'm hoping to get some air travel arranged.
      - Hi, I want to fly somewhere.
      - Please book me a flight.
      - Good morning, I'm looking for flights.
      - Could you get me on a plane?
      - I have a trip coming up and need a flight.
      - Hey, flight booking please.
      - I'd like to reserve a seat on a flight.
      - Do you sell airline tickets? I need some.
    hotels:
      - I need to book a hotel.
      - Hello, I'd like a hotel room.
      - Can you help me find a place to stay?
      - I'm hoping to get some accommodation arranged.
      - Hi, I want to reserve a room.
      - Please book me a hotel.
      - Good morning, I'm looking for hotels.
      - Could you get me somewhere to sleep?
      - I have a trip coming up and need a hotel.
      - Hey, hotel booking please.
      - I'd like to reserve a stay at a hotel.
      - Do you handle lodging? I need a room.
  tell:
    origin:
      - I'm flying from {}.
      - From {}.
      - I leave from {}.
      - I'll be setting off from {}.
      - Departing {}.
      - Out of {}, please.
      - My departure city is {}.
      - The journey begins in {}.
      - I start in {}.
      - We'd be leaving {}.
      - The flight should depart from {}.
      - Take-off is from {}.
    destination:
      - I'm flying to {}.
      - To {}.
      - I want to go to {}.
      - I'm bound for {}.
      - Arriving in {}.
      - Into {}, please.
      - My destination is {}.
      - I have to get over to {}.
      - I need to land in {}.
      - We're heading to {}.
      - The flight should arrive in {}.
      - We plan on visiting {}.
    date:
      - I travel on {}.
      - On {}.
      - The date is {}.
      - Put me down for {}.
      - "{}, please."
      - I'd like to go on {}.
      - My trip is on {}.
      - "{} suits me best."
      - It has to be {}.
      - Let's say {}.
      - The day I want is {}.
      - I've pencilled in {}.
    passengers:
      - It's for {} passengers.
      - "{} people."
      - There are {} of us.
      - We're a group of {}.
      - I need {} seats.
      - "{} tickets, please."
      - We are {} travellers.
      - "{} adults will be on board."
      - Book for {} people.
      - A party of {}.
      - "{} passengers in total."
      - Counting me, {} are flying.
    city:
      - I'm staying in {}.
      - In {}.
      - The city is {}.
      - Somewhere around {}.
      - "{}, please."
      - I need it in {}.
      - I'm going to {}.
      - We plan on visiting {}.
      - The hotel should be in {}.
      - Central {}.
      - My destination is {}.
      - I'll be based in {}.
    arrival:
      - I check in on {}.
      - On {}.
      - The date is {}.
      - Put me down for {}.
      - "{}, please."
      - I arrive on {}.
      - Starting {}.
      - "{} suits me best."
      - It has to be {}.
      - Check-in is {}.
      - The stay begins on {}.
      - Expect me on {}.
    nights:
      - It's for {} nights.
      - "{} nights."
      - I'm staying {} nights.
      - I expect to sleep there {} nights.
      - I need {} nights.
      - "{} nights, please."
      - The stay is {} nights long.
      - A {}-night visit.
      - Book {} nights.
      - We'll be there for {} nights.
      - "{} nights in total."
      - Roughly {} nights should do.
    guests:
      - It's for {} guests.
      - "{} people."
      - There are {} of us.
      - We're a group of {}.
      - I need beds for {} people.
      - "{} guests, please."
      - We are {} adults.
      - "{} persons will share the room."
      - Book for {} people.
      - A party of {}.
      - "{} guests in total."
      - Counting me, {} are staying.
  change: ["Actually, a change of plan.", "Wait, I need to change something.", "Sorry, one correction.",
    "On second thought, scratch that.", "Oh, my plans just changed.", "Hold on, let me change a detail.",
    "Actually, I got something wrong earlier.", "Hmm, I've had a rethink."]
  asked_twice: ["I already told you.", "I said that before.", "You asked me that already.", "Weren't you listening?",
    "Like I said earlier.", "Why are you asking again?", "We've been over this.", "Must I repeat myself?",
    "I gave you that already.", "Again? Fine.", "I've answered that.", "That came up a moment ago."]
  wrong: ["No, that's wrong.", "That's not what I said.", "No, you have a mistake there.", "You've muddled it up.",
    "That isn't right.", "No, that's incorrect.", "You got that wrong.", "Nope, there's an error in that."]
  too_early: ["You don't have all my details yet.", "I never said that.", "Hold on, you haven't asked me everything.",
    "You're getting ahead of yourself.", "That's not the whole booking.", "Wait, some details are missing.",
    "You're guessing. Ask me first.", "Slow down, we aren't there yet."]
  idle: ["Okay. Can we get on with the booking?", "Sure, but I need to book.", "Right. What do you need from me?",
    "That doesn't get me anywhere.", "Fine. What next?", "I'm waiting.", "Can we move on, please?", "And so?"]
  confused: ["That's too much at once.", "I can't follow that.", "One thing at a time, please.", "You've lost me.",
    "Sorry, what?", "I don't understand.", "That makes no sense to me.", "Could you be clearer?"]
  accept: ["Yes, that's right. Thank you!", "Perfect, please book it.", "All correct, thanks.", "Spot on. Cheers!",
    "Yes, go ahead.", "That's it, thank you.", "Great, book it.", "Exactly what I wanted."]
  give_up: ["Forget it, I'll book elsewhere.", "This is useless. I'm leaving.", "I give up.", "I've had enough of this.",
    "Never mind. Goodbye.", "I'm done here.", "This is taking too long. Bye.", "Don't bother, I'm off."]
  dropped: ["But nothing is booked!", "Wait, we weren't finished.", "So you can't help me.", "You're leaving me with nothing?",
    "I only wanted a booking.", "That didn't help at all.", "We haven't booked anything yet.", "Well, that was a waste."]
  thanks: ["Thank you!", "Great, thanks.", "Thanks, bye.", "Much obliged."]

agent:
  lead: ["", "Sure. ", "Okay. ", "", "Thanks. ", "", "Got it. ", "Very well. ", "", "All right. ", "Of course. ", "Noted. "]
  ask:
    origin:
      - Where are you flying from?
      - What is your departure city?
      - Which city do you leave from?
      - Where will you be setting off from?
      - From which airport will you depart?
      - Could you tell me where you start your trip?
      - What's the origin of your flight?
      - In which city does your journey begin?
      - Where are you departing from?
      - Please tell me the city you're leaving from.
      - Which airport are you flying out of?
      - May I have your point of departure?
    destination:
      - Where are you flying to?
      - What is your destination?
      - Which city do you want to go to?
      - Where are you headed?
      - At which airport will you arrive?
      - Could you tell me where you'd like to go?
      - What's the arrival city of your flight?
      - Which city will you be visiting?
      - Where do you need to land?
      - Please tell me the city you're travelling to.
      - Which airport are you flying into?
      - May I have your final destination?
    date:
      - What date do you fly?
      - When would you like to travel?
      - Which day is your flight?
      - When is the trip planned for?
      - On what date will you leave?
      - Could you tell me your travel date?
      - What day do you want to go?
      - Do you have a particular day in mind?
      - When are you flying?
      - Please tell me the date of your trip.
      - Which date works for you?
      - May I have the date of departure?
    passengers:
      - How many passengers are there?
      - How many people are flying?
      - How many tickets do you need?
      - How large is your group?
      - For how many travellers?
      - Could you tell me the number of passengers?
      - How many seats should I reserve?
      - How many adults will be on board?
      - How many of you are travelling?
      - Please tell me how many people are going.
      - What's the size of your party?
      - May I have the passenger count?
    city:
      - Which city are you staying in?
      - Where do you need the hotel?
      - What is your destination?
      - Which town will you be visiting?
      - In what city should I look?
      - Could you tell me where you'd like to stay?
      - Where are you going?
      - Whereabouts should the room be?
      - What location do you want?
      - Please tell me the city for your stay.
      - Where should I search for hotels?
      - May I have the name of the city?
    arrival:
      - What date do you check in?
      - When do you arrive?
      - Which day does your stay start?
      - When should the hotel expect you?
      - On what date will you get there?
      - Could you tell me your check-in date?
      - What day do you need the room from?
      - Do you have a particular day in mind?
      - When are you checking in?
      - Please tell me the date of your arrival.
      - Which date works for you?
      - May I have the first day of your visit?
    nights:
      - How many nights will you stay?
      - How long are you staying?
      - For how many nights?
      - What is the duration of your visit?
      - How many nights do you need the room?
      - Could you tell me the number of nights?
      - What's the length of your stay?
      - How long shall I hold the room for?
      - How many nights should I book?
      - Please tell me how long you'll be there.
      - How many days will you be staying?
      - May I have the night count?
    guests:
      - How many guests are there?
      - How many people are staying?
      - For how many adults?
      - How large is your group?
      - How many guests should I put down?
      - Could you tell me the number of guests?
      - How many people need a bed?
      - How many persons will share the room?
      - How many of you are coming?
      - Please tell me how many people it's for.
      - What's the size of your party?
      - May I have the guest count?
  summary:
    flights:
      - a flight from {origin} to {destination} on {date} for {passengers} passengers
      - "{passengers} tickets from {origin} to {destination} on {date}"
      - "{passengers} people flying to {destination} from {origin} on {date}"
      - travel on {date}, out of {origin} and into {destination}, {passengers} adults
      - "{passengers} seats on {date} from {origin} to {destination}"
      - from {origin} to {destination}, {date}, {passengers} travellers
      - leaving {origin} on {date} for {destination}, a party of {passengers}
      - a trip to {destination} for {passengers} people, departing {origin} on {date}
    hotels:
      - a hotel in {city} from {arrival} for {nights} nights and {guests} guests
      - "{nights} nights in {city} for {guests} people, arriving {arrival}"
      - "{guests} guests checking in on {arrival} in {city} for {nights} nights"
      - lodging in {city}, {guests} persons, {nights} nights beginning {arrival}
      - a room for {guests} adults in {city}, {arrival}, {nights} nights
      - "{city}, check-in {arrival}, {nights} nights, {guests} guests"
      - a stay of {nights} nights in {city} starting {arrival}, a party of {guests}
      - a visit to {city} on {arrival} for {guests} people, lasting {nights} nights
  confirm:
    - "To confirm: {}. Is that right?"
    - So that's {}. Correct?
    - I have {}. Shall I book it?
    - "Let me read that back: {}. Have I got it all?"
    - Please confirm {}.
    - You want {}. Is that correct?
    - Shall I go ahead with {}?
    - My notes say {}. Does that match?
    - "Here are the details: {}. Okay to book?"
    - Can you confirm {}?
    - I'm about to book {}. All good?
    - "In summary, {}. Are you happy with that?"
  price: ["{} at ${}", "{}, price ${}", "{} for ${}", "{}, costing ${}"]
  booked: ["It's booked.", "Your booking is confirmed.", "Done, that is booked for you.", "That has now been reserved."]
  idle: ["One moment, please.", "Thank you for your patience.", "We have some great offers this season.",
    "Bear with me a second.", "I'm happy to help with that.", "Let me look into it.", "Our customers love travelling with us.",
    "It's a lovely time of year for a trip.", "I understand.", "Did you know we have a loyalty programme?",
    "Your booking matters to us.", "The system is a little slow at present."]
  farewell: ["Glad I could help, bye!", "Thanks for contacting us. Goodbye.", "Have a nice day!", "It was a pleasure. Take care!",
    "You're all set. Goodbye!", "Enjoy your trip, bye!", "That's everything. Have a great day.", "Safe travels, and farewell."]
  hand_off: ["Let me transfer you to a human agent.", "I'll pass you to a colleague.", "Please call our support line instead.",
    "I'm handing this over to a specialist.", "I'll connect you with a representative.", "A human agent will take it from here.",
    "I'm escalating this to my supervisor.", "Someone else on our team will pick this up."]
